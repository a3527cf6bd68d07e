//! What a response repeats of its request.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::written::Written;

/// Kept as text, which is many times smaller than the parsed value.
type Repeated = Written<Value>;

#[derive(Deserialize, Serialize, JsonSchema)]
pub struct Echo {
    instructions: Option<Repeated>,
    max_output_tokens: Option<i64>,
    metadata: Option<Repeated>,
    #[serde(default = "yes")]
    parallel_tool_calls: bool,
    reasoning: Option<Repeated>,
    temperature: Option<f64>,
    text: Option<Repeated>,
    #[serde(default = "auto")]
    #[schemars(!default)]
    tool_choice: Repeated,
    #[serde(default = "no_tools")]
    #[schemars(!default)]
    tools: Repeated,
    top_p: Option<f64>,
}

fn yes() -> bool {
    true
}

fn auto() -> Repeated {
    Written::new(&json!("auto"))
}

fn no_tools() -> Repeated {
    Written::new(&json!([]))
}

impl Echo {
    /// Without the fields that are usually long.
    pub fn brief(&self) -> Self {
        let (reasoning, tool_choice) = (self.reasoning.clone(), self.tool_choice.clone());
        Self { instructions: None, metadata: None, text: None, tools: no_tools(), reasoning, tool_choice, ..*self }
    }

    /// These are held until the reply ends, and what no prompt shows of them meets no other limit.
    pub fn check(&self, limit: usize) -> Result<()> {
        let fields = [
            ("metadata", self.metadata.as_ref()),
            ("reasoning", self.reasoning.as_ref()),
            ("text", self.text.as_ref()),
            ("tool_choice", Some(&self.tool_choice)),
            ("tools", Some(&self.tools)),
        ];
        match fields.into_iter().find(|(_, value)| value.is_some_and(|value| value.bytes() > limit)) {
            Some((field, _)) => {
                Err(ApiError::invalid(field, &format!("is over the limit of {limit} bytes; shorten it")))
            }
            None => Ok(()),
        }
    }
}
