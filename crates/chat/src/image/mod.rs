//! Image files to the patches that a model's encoder takes, and the text that holds their place in a prompt.

mod file;
mod recent;
mod resize;
mod shape;

use std::fmt::Write;
use std::sync::{Arc, Mutex, PoisonError};

use russet_checkpoint::{Design, Grid, Image, Vision};

use self::file::File;
pub use self::file::{ImageError, MAX_BYTES, MAX_PIXELS, MAX_SIDE};
use self::recent::Recent;
use self::shape::Shape;

/// How many images may be decoded at once.
const LANES: usize = 4;

/// Prepares images as a checkpoint's processor does.
#[derive(Debug)]
pub struct ImageProcessor {
    vision: Vision,
    recent: Recent,
    /// Held while decoding. The digest picks the lane, so copies of an image wait for the first and then find it.
    lanes: [Mutex<()>; LANES],
}

/// An image file that is within the limits, and has not been decoded.
pub struct Header<'a> {
    file: File<'a>,
    digest: [u8; 32],
    shape: Shape,
}

impl Header<'_> {
    /// The shape that the prepared image will have.
    pub fn grid(&self) -> Grid {
        self.shape.grid
    }

    /// The digest that the prepared image will have.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    /// The same image under a digest of `salt`'s own, so that caches take it for another.
    #[must_use]
    pub fn salted(self, salt: &str) -> Self {
        // No image file starts as this does.
        Self { digest: digest(&[b"salt", &self.digest[..], salt.as_bytes()].concat()), ..self }
    }
}

fn digest(bytes: &[u8]) -> [u8; 32] {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

impl ImageProcessor {
    /// A processor for the encoder that `vision` describes.
    pub fn new(vision: Vision) -> Self {
        Self { vision, recent: Recent::default(), lanes: Default::default() }
    }

    /// What a chat template writes once for each image. It is the text of [`Vision::image_token`].
    pub fn placeholder(&self) -> &'static str {
        match self.vision.design {
            Design::Tiled(_) => "<image>",
            Design::Whole(_) => "<|image_pad|>",
        }
    }

    /// The text that replaces the placeholder of an image, before the prompt is tokenized.
    pub fn expansion(&self, grid: Grid) -> String {
        const BORDER: &str = "<fake_token_around_image>";
        let frame = self.placeholder().repeat(grid.frame_tokens());
        if matches!(self.vision.design, Design::Whole(_)) {
            return frame;
        }
        let mut text = String::new();
        for row in 1..=grid.tile_rows {
            for column in 1..=grid.tile_columns {
                write!(text, "{BORDER}<row_{row}_col_{column}>{frame}").expect("a string takes any text");
            }
            text += if row < grid.tile_rows { "\n" } else { "\n\n" };
        }
        text + BORDER + "<global-img>" + &frame + BORDER
    }

    /// Reads the header of a PNG, JPEG, WebP or GIF file, and checks it against the limits.
    pub fn inspect<'a>(&self, bytes: &'a [u8]) -> Result<Header<'a>, ImageError> {
        let file = File::inspect(bytes)?;
        Ok(Header { shape: Shape::of(&self.vision, file.size), file, digest: digest(bytes) })
    }

    /// Decodes an image, turns it upright, lays it on white, resizes it and cuts it up. An animation gives its first
    /// frame. This blocks, unless the same file was prepared recently.
    pub fn prepare(&self, header: &Header<'_>) -> Result<Arc<Image>, ImageError> {
        let Header { file, digest, shape } = header;
        if let Some(image) = self.recent.find(digest) {
            return Ok(image);
        }
        let _turn = self.lanes[usize::from(digest[0]) % LANES].lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(image) = self.recent.find(digest) {
            return Ok(image);
        }
        let pixels = resize::patches(&self.vision, shape, file.decode()?);
        let image = Arc::new(Image { digest: *digest, grid: shape.grid, pixels });
        self.recent.add(image.clone());
        Ok(image)
    }
}
