//! Pictures to ask about.

use fastrand::Rng;
use image::codecs::jpeg::JpegEncoder;
use image::{Rgb, RgbImage};
use russet_service::{Content, Conversation, ImageSource, Message, Part, Prompt, Role};

/// The width and height of a photo.
pub const PHOTO: (u32, u32) = (1600, 1200);
const DISCS: usize = 5;

/// They part at their first word, so only the picture can come from a cache.
pub const QUESTIONS: [&str; 2] = ["What shapes are in this picture?", "Name the colour of the background."];

/// A JPEG file of discs on a gradient, with grain so that it is about as costly to decode as a photo.
pub fn jpeg((width, height): (u32, u32), random: &mut Rng) -> Vec<u8> {
    let colour = |random: &mut Rng| [(); 3].map(|()| random.u8(..180));
    let background = colour(random);
    let discs = [(); DISCS].map(|()| (random.u32(..width), random.u32(..height), random.u32(80..300), colour(random)));
    let picture = RgbImage::from_fn(width, height, |x, y| {
        let disc = discs.iter().find(|(a, b, radius, _)| x.abs_diff(*a).pow(2) + y.abs_diff(*b).pow(2) < radius.pow(2));
        let light = (y * 60 / height) as u8 + random.u8(..16);
        Rgb(disc.map_or(background, |&(.., colour)| colour).map(|value| value + light))
    });
    let mut file = Vec::new();
    JpegEncoder::new_with_quality(&mut file, 90).encode_image(&picture).expect("JPEG can hold it");
    file
}

/// A user's message of any `pictures`, and then `text`.
pub fn question(pictures: impl IntoIterator<Item = ImageSource>, text: String) -> Prompt {
    let parts = pictures.into_iter().map(Part::Image).chain([Part::Text(text)]).collect();
    Prompt::Chat(Conversation::new(vec![Message { content: Content::Parts(parts), ..Message::new(Role::User, "") }]))
}
