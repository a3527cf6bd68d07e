//! Prompts of any length, made of text that no tokenizer or template was tuned to.

use fastrand::Rng;
use russet_service::{Content, Conversation, ImageSource, Message, Part, Prompt, Role};

use super::schemas;
use crate::{edit, picture};

const LANGUAGES: &str = include_str!("languages.txt");
const CODE: &str = concat!(include_str!("../load.rs"), include_str!("../http.rs"), include_str!("../workload.rs"));

/// What a long prompt holds, where a short one has one of each.
const LONG_MESSAGES: usize = 201;
const LONG_TOOLS: usize = 50;
const LONG_PICTURES: usize = 16;
const PICTURE_SIZE: (u32, u32) = (640, 480);

/// What a prompt is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Prose,
    Languages,
    Code,
    Chat,
    Tools,
    Pictures,
}

impl Input {
    /// A prompt with about `bytes` of text. Equal arguments give equal prompts, so the server's cache has them.
    pub fn prompt(self, long: bool, bytes: usize) -> Prompt {
        let mut random = Rng::with_seed(0);
        let text = self.text(bytes, &mut random);
        let count = |if_long| if long { if_long } else { 1 };
        let (messages, tools) = match self {
            Self::Prose | Self::Languages | Self::Code => return Prompt::Text(text),
            Self::Chat => {
                let roles = [Role::User, Role::Assistant].into_iter().cycle();
                (
                    roles
                        .zip(pieces(&text, count(LONG_MESSAGES)))
                        .map(|(role, text)| Message::new(role, text))
                        .collect(),
                    vec![],
                )
            }
            Self::Tools => {
                let tools = pieces(&text, count(LONG_TOOLS)).enumerate().map(schemas::tool).collect();
                (vec![Message::new(Role::User, "Deal with what is most urgent.")], tools)
            }
            Self::Pictures => {
                let file = |_| ImageSource::File(picture::jpeg(PICTURE_SIZE, &mut random).into());
                return picture::question((0..count(LONG_PICTURES)).map(file), text);
            }
        };
        Prompt::Chat(Conversation { tools, ..Conversation::new(messages) })
    }

    fn text(self, bytes: usize, random: &mut Rng) -> String {
        let mut text = String::new();
        while text.len() < bytes {
            text += &match self {
                Self::Code => CODE.into(),
                Self::Languages => {
                    format!("{}\n", random.choice(LANGUAGES.lines().collect::<Vec<_>>()).unwrap_or_default())
                }
                _ => edit::request(random),
            };
        }
        text.truncate(text.floor_char_boundary(bytes));
        text
    }
}

/// `text` in `count` pieces of about equal length.
fn pieces(text: &str, count: usize) -> impl Iterator<Item = &str> {
    let cut = move |index| text.floor_char_boundary(text.len() * index / count);
    (0..count).map(move |index| &text[cut(index)..cut(index + 1)])
}

/// `prompt` with `ending` after its last text.
pub fn ending_in(prompt: &Prompt, ending: &str) -> Prompt {
    let mut prompt = prompt.clone();
    let content = match &mut prompt {
        Prompt::Text(text) => return Prompt::Text(std::mem::take(text) + ending),
        Prompt::Chat(chat) => chat.messages.last_mut().map(|message| &mut message.content),
        _ => None,
    };
    match content {
        Some(Content::Text(text)) => text.push_str(ending),
        Some(Content::Parts(parts)) => parts.push(Part::Text(ending.into())),
        None => {}
    }
    prompt
}
