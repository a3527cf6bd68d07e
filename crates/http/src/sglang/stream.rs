//! Events as cumulative response objects.

use russet_service::{Event, EventKind, Generation, Progress};

use super::response::Writer;
use crate::sse::{Encoder, Frames};

/// Each object repeats all that came before, so a choice's events that are ready together become one object.
pub struct Snapshots {
    writer: Writer,
    /// The choices with news that has not been written.
    changed: Vec<usize>,
}

impl Snapshots {
    pub fn new(writer: Writer) -> Self {
        Self { writer, changed: Vec::new() }
    }

    fn write(&self, generation: &Generation, index: usize, progress: Option<Progress>, frames: &mut Frames) {
        let mut reply = self.writer.reply(index, generation.choice_usage(index));
        reply.prompt_progress = progress.map(Into::into);
        frames.push(&reply);
    }
}

impl Encoder for Snapshots {
    const IS_CUMULATIVE: bool = true;

    fn event(&mut self, generation: &Generation, Event { choice, kind }: Event, frames: &mut Frames) {
        let transcript = &mut self.writer.transcripts[choice];
        match kind {
            EventKind::Progress(progress) => return self.write(generation, choice, Some(progress), frames),
            EventKind::Prompt(prompt) => transcript.add_prompt(&prompt),
            EventKind::Delta(delta) => transcript.add_output(&delta),
            // Only a chat has these.
            EventKind::Reasoning(_) | EventKind::Call { .. } | EventKind::Arguments { .. } => {}
            EventKind::Finish(finish) => transcript.finish(finish),
        }
        self.changed.push(choice);
    }

    fn heartbeat(&mut self, generation: &Generation, frames: &mut Frames) {
        if let Some(index) = self.writer.transcripts.iter().position(|choice| choice.finish.is_none()) {
            self.write(generation, index, None, frames);
        }
    }

    fn flush(&mut self, generation: &Generation, _complete: bool, frames: &mut Frames) {
        self.changed.sort_unstable();
        self.changed.dedup();
        for &index in &self.changed {
            self.write(generation, index, None, frames);
        }
        self.changed.clear();
    }
}
