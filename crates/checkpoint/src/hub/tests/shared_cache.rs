//! Snapshots as Python's client leaves them: `main` is set from the first file on, and files come in any order.

use serde_json::{Map, json};

use super::*;

const OPTIONAL: [&str; 3] = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"];

impl Setup {
    /// A cache that has the whole model but `missing`. Recent clients also note the commit's `tree`.
    fn left_by_python(missing: &str, tree: bool) -> Self {
        let setup = Self::new();
        let files = setup.mock.state().files.clone();
        setup.write("refs/main", COMMIT);
        for name in NEEDED.into_iter().filter(|name| *name != missing) {
            setup.write(&format!("snapshots/{COMMIT}/{name}"), &files[name]);
        }
        if tree {
            let entry =
                |(name, bytes): (&String, &Vec<u8>)| (name.clone(), json!({"size": bytes.len(), "blob_id": ""}));
            let tree = json!({"format_version": 1, "files": files.iter().map(entry).collect::<Map<_, _>>()});
            setup.write(&format!("trees/{COMMIT}.json"), tree.to_string());
        }
        setup
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.cached(path).parent().unwrap()).unwrap();
        fs::write(self.cached(path), contents).unwrap();
    }
}

#[test]
fn a_missing_file_is_fetched_or_named_if_it_is_known_to_exist() {
    for (missing, tree) in NEEDED.into_iter().flat_map(|name| [(name, true), (name, false)]) {
        let setup = Setup::left_by_python(missing, tree);
        setup.mock.state().fails_from = Some(0);
        if tree || !OPTIONAL.contains(&missing) {
            let error = setup.fetch_with(OFFLINE).unwrap_err();
            assert!(error.contains("incomplete") && error.contains(missing), "{error}");
            setup.fetch().unwrap_err();
        } else {
            // Nothing tells this copy from a whole one of a repository without that file.
            setup.fetch_with(OFFLINE).unwrap();
            setup.fetch().unwrap();
        }

        setup.mock.state().fails_from = None;
        setup.assert_fetches_the_model();
        assert_eq!(setup.mock.downloads(), [missing]);
        setup.mock.state().requests.clear();
        setup.fetch().unwrap();
        assert!(setup.mock.state().requests.is_empty());
    }
}

#[test]
fn cached_weights_are_completed_from_their_own_commit() {
    let setup = Setup::left_by_python("chat_template.jinja", false);
    setup.publish_after(0);
    setup.assert_fetches_the_model();
}

#[test]
fn a_whole_snapshot_needs_no_hub() {
    for tree in [true, false] {
        let setup = Setup::left_by_python("", tree);
        setup.assert_fetches_the_model();
        assert!(setup.mock.state().requests.is_empty());
    }
}

#[test]
fn a_file_that_the_repository_lacks_is_not_waited_for() {
    let marked = Setup::left_by_python("generation_config.json", false);
    marked.write(&format!(".no_exist/{COMMIT}/generation_config.json"), "");
    marked.fetch().unwrap();
    assert!(marked.mock.state().requests.is_empty());

    let elsewhere = Setup::left_by_python("chat_template.jinja", false);
    elsewhere.write(&format!("snapshots/{COMMIT}/tokenizer_config.json"), r#"{"chat_template": "template"}"#);
    elsewhere.fetch().unwrap();
    assert!(elsewhere.mock.state().requests.is_empty());

    let asked = Setup::left_by_python("generation_config.json", false);
    asked.mock.state().files.remove("generation_config.json");
    asked.fetch().unwrap();
    asked.mock.state().requests.clear();
    asked.fetch().unwrap();
    assert!(asked.mock.state().requests.is_empty());
}

#[test]
fn a_head_that_python_left_out_is_fetched_if_it_can_be() {
    let setup = Setup::left_by_python("generation_config.json", false);
    setup.mock.state().files.remove("generation_config.json");
    setup.mock.state().files.insert("mtp.safetensors".to_owned(), b"a head".to_vec());
    setup.mock.state().fails_from = Some(1);
    assert!(!setup.fetch().unwrap().join("mtp.safetensors").exists());
    setup.mock.state().fails_from = None;
    assert_eq!(fs::read(setup.fetch().unwrap().join("mtp.safetensors")).unwrap(), b"a head");
}
