//! The images of one request.

use std::ops::Range;
use std::sync::Arc;

use russet_checkpoint::Vision;
use russet_model::vision::{Layout, LayoutError, SpanImages};

use super::{Key, Keys, RequestImage, is_image};

pub(super) struct Slot {
    pub key: Key,
    pub image: RequestImage,
    /// Held from when they are supplied until the image's last position has been submitted.
    pub rows: Option<Arc<Vec<f32>>>,
}

pub(crate) struct PromptImages {
    layout: Layout,
    image_token: u32,
    pub(super) slots: Vec<Slot>,
}

pub(crate) fn layout(vision: &Vision, prompt: &[u32], images: &[RequestImage]) -> Result<Layout, LayoutError> {
    Layout::new(vision, prompt, &images.iter().map(|image| image.grid).collect::<Vec<_>>())
}

impl PromptImages {
    /// Also tells `sequence`, which has passed its check, where the images are, and puts their keys in its prompt.
    pub(crate) fn new(
        vision: &Vision,
        images: Vec<RequestImage>,
        keys: &mut Keys,
        sequence: &mut russet_scheduler::Request,
    ) -> Self {
        let layout = layout(vision, &sequence.prompt, &images).expect("the request was checked");
        let slots =
            images.into_iter().map(|image| Slot { key: keys.key(image.digest, sequence.partition), image, rows: None });
        let slots: Vec<_> = slots.collect();
        sequence.images = (0..slots.len()).map(|index| layout.extent(index)).collect();
        for (slot, extent) in slots.iter().zip(&sequence.images) {
            let places = sequence.prompt[extent.clone()].iter_mut().filter(|token| **token == vision.image_token);
            places.for_each(|token| *token = slot.key);
        }
        Self { layout, image_token: vision.image_token, slots }
    }

    /// The rotary coordinate of text at `position`.
    pub(crate) fn coordinate(&self, position: usize) -> usize {
        self.layout.coordinate(position)
    }

    /// The tokens of a span as the model knows them, and what images add to it.
    pub(crate) fn span(&self, positions: Range<usize>, keyed: &[u32]) -> (Vec<u32>, SpanImages<'_>) {
        let tokens = keyed.iter().map(|&token| if is_image(token) { self.image_token } else { token }).collect();
        let rows = |index: usize| &self.slots[index].rows.as_ref().expect("a span ends before a missing image")[..];
        (tokens, self.layout.span(positions, rows))
    }

    /// Lets go of the rows of the images that end at or before `position`.
    pub(crate) fn release_before(&mut self, position: usize) {
        let passed = self.slots.iter_mut().enumerate().filter(|(_, slot)| slot.rows.is_some());
        passed.filter(|(index, _)| self.layout.extent(*index).end <= position).for_each(|(_, slot)| slot.rows = None);
    }
}
