//! Tools, and groups of them.

use std::collections::{BTreeSet, HashMap};

use russet_service::Tool;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::freeform::{self, InputFormat};
use crate::error::{ApiError, Result};
use crate::object::{required, shorten};

/// How the types of the tools start that OpenAI's service runs itself. Agents offer them unasked and work without them.
const HOSTED: [&str; 6] = ["web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp"];

/// How the client knows each tool, by the name that the model knows it under.
pub type Offered = HashMap<String, Offer>;

pub struct Offer {
    pub namespace: Option<String>,
    pub name: String,
    pub is_freeform: bool,
}

/// A function, a custom tool that takes free text, or a namespace of such `tools`. Hosted tools are left out.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "ResponsesTool")]
pub struct WireTool {
    #[serde(rename = "type")]
    #[schemars(extend("examples" = ["function", "custom", "namespace"]))]
    kind: String,
    name: Option<String>,
    description: Option<String>,
    parameters: Option<Value>,
    strict: Option<bool>,
    format: Option<InputFormat>,
    tools: Option<Vec<WireTool>>,
}

/// The name under which the model knows a function.
pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

pub fn flatten(given: Vec<WireTool>) -> Result<(Vec<Tool>, Offered)> {
    let (mut functions, mut skipped) = (Vec::new(), BTreeSet::new());
    for (index, mut tool) in given.into_iter().enumerate() {
        let path = format!("tools[{index}]");
        if let Some(hosted) = HOSTED.into_iter().find(|hosted| tool.kind.starts_with(hosted)) {
            skipped.insert(hosted);
        } else if tool.kind == "namespace" {
            let namespace = tool.name.filter(|name| Tool::is_name(name));
            let namespace =
                namespace.ok_or_else(|| ApiError::invalid(&path, "needs a `name` such as a function has"))?;
            for (index, mut member) in tool.tools.into_iter().flatten().enumerate() {
                // Templates know no groups, so the first member introduces its group.
                let descriptions = [tool.description.take(), member.description].into_iter().flatten();
                member.description = descriptions.reduce(|group, own| format!("{group}\n{own}"));
                functions.push(function(member, Some(&namespace), &format!("{path}.tools[{index}]"))?);
            }
        } else {
            functions.push(function(tool, None, &path)?);
        }
    }
    if !skipped.is_empty() {
        tracing::info!("left out hosted tools, which this server cannot run: {skipped:?}");
    }
    let entry = |(tool, offer): (Tool, Offer)| {
        let name = tool.name.clone();
        (tool, (name, offer))
    };
    Ok(functions.into_iter().map(entry).collect())
}

fn function(tool: WireTool, namespace: Option<&str>, path: &str) -> Result<(Tool, Offer)> {
    let (parameters, is_freeform) = match tool.kind.as_str() {
        "function" => (tool.parameters, false),
        "custom" => (Some(freeform::parameters(tool.format)), true),
        kind => {
            let problem = format!("has the type {:?}, which this server lacks; make it a function", shorten(kind));
            return Err(ApiError::invalid(path, &problem));
        }
    };
    let name = required(&format!("{path}.name"), tool.name)?;
    let function =
        Tool { name: full_name(namespace, &name), description: tool.description, parameters, strict: tool.strict };
    Ok((function, Offer { namespace: namespace.map(String::from), name, is_freeform }))
}
