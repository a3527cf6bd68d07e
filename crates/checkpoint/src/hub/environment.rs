//! The variables and files by which Python's `huggingface_hub` is set up.

use std::path::{Path, PathBuf};

pub(crate) struct Environment {
    /// Without a slash at its end.
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
}

impl Environment {
    /// `variable` looks up an environment variable. Where there are two names, the second is the older.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let tidy = |value: String| Some(value.trim().to_owned()).filter(|value| !value.is_empty());
        let text = |name| variable(name).and_then(tidy);
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let user_home = std::env::home_dir().unwrap_or_default();
        // Dockerfiles and service units leave `~` unexpanded, and the Python library expands it.
        let path = |name| {
            let path = text(name)?;
            Some(Path::new(&path).strip_prefix("~").map_or_else(|_| PathBuf::from(&path), |rest| user_home.join(rest)))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
            std::fs::read_to_string(file).ok().and_then(tidy)
        };
        Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            token: match text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_on) {
                true => None,
                false => text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token),
            },
            offline: text("HF_HUB_OFFLINE").or(text("TRANSFORMERS_OFFLINE")).is_some_and(is_on),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `pick` finds with all of `variables` set, then without the first, and so on.
    fn in_turn<T>(variables: &[(&str, &str)], pick: impl Fn(Environment) -> T) -> Vec<T> {
        let read = |set: &[(&str, &str)]| {
            Environment::read(|name| set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
        };
        (0..variables.len()).map(|unset| pick(read(&variables[unset..]))).collect()
    }

    #[test]
    fn the_cache_is_where_python_puts_it() {
        let variables = [
            ("HF_HUB_CACHE", "/a"),
            ("HUGGINGFACE_HUB_CACHE", "/b"),
            ("HF_HOME", "~/c"),
            ("XDG_CACHE_HOME", "/d"),
            ("HF_TOKEN", "given"),
        ];
        let home = std::env::home_dir().unwrap();
        let expected = ["/a", "/b", "c/hub", "/d/huggingface/hub", ".cache/huggingface/hub"];
        assert_eq!(in_turn(&variables, |environment| environment.cache), expected.map(|path| home.join(path)));
    }

    #[test]
    fn the_token_is_the_one_that_python_sends() {
        let home = tempfile::TempDir::new().unwrap();
        let elsewhere = home.path().join("elsewhere");
        std::fs::write(home.path().join("token"), "saved\r\n").unwrap();
        std::fs::write(&elsewhere, "moved").unwrap();
        let variables = [
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
            ("HF_TOKEN", "given"),
            ("HUGGING_FACE_HUB_TOKEN", "older"),
            ("HF_TOKEN_PATH", elsewhere.to_str().unwrap()),
            ("HF_HOME", home.path().to_str().unwrap()),
        ];
        let tokens = in_turn(&variables, |environment| environment.token.unwrap_or_default());
        assert_eq!(tokens, ["", "given", "older", "moved", "saved"]);
    }
}
