mod interruptions;
mod shared_cache;

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::mock::{COMMIT, Files, ID, MockHub, etag};
use super::{Environment, Repository};
use crate::OpenOptions;

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];
/// The files that a model is made of, in the order of their download.
const NEEDED: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.json",
    "model.safetensors",
];
const WEIGHTS: &[u8] =
    b"a hundred bytes of weights, or near enough that a connection can break in several places within them";
const LLAMA: &[u8] = br#"{"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8,
    "num_hidden_layers": 1, "num_attention_heads": 1}"#;

struct Setup {
    mock: MockHub,
    home: TempDir,
}

impl Setup {
    fn new() -> Self {
        let mock = MockHub::start(&[
            ("config.json", LLAMA),
            ("generation_config.json", br#"{"eos_token_id": 2}"#),
            ("tokenizer.json", b"{}"),
            ("tokenizer_config.json", br#"{"eos_token": "end"}"#),
            ("chat_template.jinja", b"template"),
            ("model.safetensors", WEIGHTS),
            ("consolidated.safetensors", b"a second copy"),
            ("onnx/model.onnx", b"a third"),
            ("README.md", b"prose"),
        ]);
        Self { mock, home: TempDir::new().unwrap() }
    }

    fn fetch_as(&self, options: &OpenOptions, variables: &[(&str, &str)]) -> Result<PathBuf, String> {
        let base = [("HF_HOME", self.home.path().to_str().unwrap()), ("HF_ENDPOINT", &self.mock.endpoint)];
        let lookup = |name: &str| variables.iter().chain(&base).find(|pair| pair.0 == name).map(|pair| pair.1.into());
        let check = |folder: &Path| crate::describe(folder, options).map(drop);
        Repository::new(ID, &Environment::read(lookup), options, true).fetch(check).map_err(|error| error.to_string())
    }

    fn fetch_with(&self, variables: &[(&str, &str)]) -> Result<PathBuf, String> {
        self.fetch_as(&OpenOptions::default(), variables)
    }

    fn fetch(&self) -> Result<PathBuf, String> {
        self.fetch_with(&[])
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--name").join(path)
    }

    /// Makes `main` move on after `requests` more, to a commit in which every file differs.
    fn publish_after(&self, requests: usize) -> Files {
        let state = &mut *self.mock.state();
        let files: Files =
            state.files.iter().map(|(name, bytes)| (name.clone(), [bytes, &b" "[..]].concat())).collect();
        state.next = Some((state.requests.len() + requests, files.clone()));
        files
    }

    #[track_caller]
    fn assert_fetches_the_model(&self) {
        let folder = self.fetch().unwrap();
        let files = self.mock.state().files.clone();
        assert_holds(&folder, &files);
    }
}

#[track_caller]
fn assert_holds(folder: &Path, files: &Files) {
    for name in NEEDED {
        assert_eq!(fs::read(folder.join(name)).ok().as_ref(), files.get(name), "{name}");
    }
}

#[test]
fn only_the_files_needed_are_downloaded_into_pythons_layout() {
    let setup = Setup::new();
    let folder = setup.fetch().unwrap();
    assert_eq!(setup.mock.downloads(), NEEDED);
    assert_eq!(folder, setup.cached(&format!("snapshots/{COMMIT}")));
    assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), COMMIT);
    let link = fs::read_link(folder.join("model.safetensors")).unwrap();
    assert_eq!(link, Path::new("../../blobs").join(etag(WEIGHTS)));
    assert_eq!(fs::read(folder.join(link)).unwrap(), WEIGHTS);
    // From `git hash-object`.
    let link = fs::read_link(folder.join("tokenizer.json")).unwrap();
    assert_eq!(link, Path::new("../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b"));
}

#[test]
fn a_cached_model_makes_no_request() {
    let setup = Setup::new();
    let folder = setup.fetch().unwrap();
    setup.mock.state().requests.clear();
    assert_eq!(setup.fetch().unwrap(), folder);
    assert_eq!(setup.fetch_with(OFFLINE).unwrap(), folder);
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn offline_mode_makes_no_request_and_says_what_is_missing() {
    let setup = Setup::new();
    let by_option = setup.fetch_as(&OpenOptions { offline: true, ..OpenOptions::default() }, &[]);
    assert!(by_option.unwrap_err().contains("offline mode is on"));
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        assert!(setup.fetch_with(&[(variable, "True")]).unwrap_err().contains("offline mode is on"));
    }
    assert!(setup.mock.state().requests.is_empty());

    setup.fetch_with(&[("HF_HUB_OFFLINE", "0")]).unwrap();
    fs::remove_file(setup.cached(&format!("blobs/{}", etag(WEIGHTS)))).unwrap();
    let error = setup.fetch_with(OFFLINE).unwrap_err();
    assert!(error.contains("incomplete") && error.contains("model.safetensors"), "{error}");

    setup.mock.state().requests.clear();
    setup.assert_fetches_the_model();
    assert_eq!(setup.mock.downloads(), ["model.safetensors"]);
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_download() {
    for (file, contents, expected) in [
        ("config.json", Some(br#"{"model_type": "mamba"}"#), "\"mamba\""),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("model.safetensors", None, "only safetensors"),
    ] {
        let setup = Setup::new();
        setup.mock.state().files.remove(file);
        setup.mock.state().files.extend(contents.map(|bytes| (file.to_owned(), bytes.to_vec())));
        let error = setup.fetch().unwrap_err();
        assert!(error.contains(expected), "{error}");
        assert!(!setup.mock.downloads().iter().any(|name| name.ends_with(".safetensors")));
    }
}

#[test]
fn weights_that_cannot_fit_are_refused_before_they_download() {
    let setup = Setup::new();
    setup.mock.state().files.insert("model.safetensors".to_owned(), vec![0; 3 << 20]);
    let fetch = |quantize| {
        let options = OpenOptions { quantize, memory_bytes: Some(2 << 20), ..OpenOptions::default() };
        setup.fetch_as(&options, &[])
    };
    let error = fetch(None).unwrap_err();
    assert!(error.contains("at least 3 MB") && error.contains("only 2 MB"), "{error}");
    assert!(!setup.mock.downloads().iter().any(|name| name.ends_with(".safetensors")));
    fetch(Some(4)).unwrap();
}

#[test]
fn files_in_folders_come_with_their_model() {
    for name in ["mtp/weights.safetensors", "additional_chat_templates/tool_use.jinja"] {
        let setup = Setup::new();
        setup.mock.state().files.insert(name.to_owned(), b"contents".to_vec());
        assert_eq!(fs::read(setup.fetch().unwrap().join(name)).unwrap(), b"contents");
    }
}

#[test]
fn shards_are_found_despite_a_stale_index() {
    let setup = Setup::new();
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let index = br#"{"weight_map": {"a": "model-00001-of-00005.safetensors", "b": "../../outside.safetensors"}}"#;
    setup.mock.state().files.remove("model.safetensors");
    setup.mock.state().files.insert("model.safetensors.index.json".to_owned(), index.to_vec());
    setup.mock.state().files.extend(shards.map(|name| (name.to_owned(), name.into())));
    setup.fetch().unwrap();
    assert!(setup.mock.downloads().ends_with(&shards.map(str::to_owned)));
}

#[test]
fn the_token_reaches_the_hub_and_not_storage() {
    let setup = Setup::new();
    setup.mock.state().gated = true;
    let error = setup.fetch().unwrap_err();
    assert!(error.contains("is gated") && error.contains("HF_TOKEN"), "{error}");

    setup.mock.state().requests.clear();
    setup.fetch_with(&[("HF_TOKEN", "given")]).unwrap();
    for request in &setup.mock.state().requests {
        let is_storage = ["/gateway", "/storage"].iter().any(|place| request.path.starts_with(place));
        assert_eq!(request.authorization.as_deref(), (!is_storage).then_some("Bearer given"), "{request:?}");
    }
}

#[test]
fn an_unknown_model_names_the_remedies() {
    let (setup, options) = (Setup::new(), OpenOptions::default());
    let environment =
        Environment { endpoint: setup.mock.endpoint, cache: setup.home.path().into(), token: None, offline: false };
    let error =
        Repository::new("owner/absent", &environment, &options, true).fetch(|_| Ok(())).unwrap_err().to_string();
    assert!(error.starts_with("owner/absent: ") && error.contains("401") && error.contains("HF_TOKEN"), "{error}");
}
