//! Shapes, pixel values and prompts, against transformers' processors.

use std::sync::Arc;

use image::ImageEncoder;
use image::codecs::png::PngEncoder;
use russet_chat::Tokenizer;
use russet_checkpoint::{Checkpoint, Design, Grid};
use russet_tests::models;
use russet_tests::pictures::png;
use russet_tests::vision::{self, IDEFICS3, QWEN3_5_VISION, QWEN3_VL, Record, SMOLVLM};

use crate::processor;

const PROCESSORS: [&str; 4] = [IDEFICS3, QWEN3_VL, QWEN3_5_VISION, SMOLVLM];

fn blank(width: u32, height: u32) -> Vec<u8> {
    let (mut file, pixels) = (Vec::new(), vec![0; (width * height) as usize]);
    PngEncoder::new(&mut file).write_image(&pixels, width, height, image::ExtendedColorType::L8).unwrap();
    file
}

#[test]
fn shapes_are_those_of_transformers() {
    for name in PROCESSORS {
        let (vision, processor) = (models::open(name).vision().unwrap().clone(), processor(name));
        for (width, height, rows, columns) in Record::of(name).shapes {
            let grid = processor.inspect(&blank(width, height)).unwrap().grid();
            let ours = match vision.design {
                Design::Tiled(_) => (grid.tile_rows, grid.tile_columns),
                Design::Whole(_) => (grid.rows * vision.merge, grid.columns * vision.merge),
            };
            assert_eq!(ours, (rows, columns), "{name}, {width}x{height}");
        }
    }
}

#[test]
fn pixel_values_are_those_of_transformers() {
    for name in PROCESSORS {
        let checkpoint = models::open(name);
        let vision = checkpoint.vision().unwrap();
        let (side, patch_bytes) = (vision.patch_size, 3 * vision.patch_size.pow(2));
        for samples in Record::of(name).samples {
            let (width, height, seed) = samples.picture;
            let image = vision::prepare(&checkpoint, &png(width, height, seed));
            let patches = image.grid.frame_tokens() * vision.merge.pow(2);
            assert_eq!(image.pixels.len(), image.grid.frames() * patches * patch_bytes);

            let mut errors = Vec::new();
            for (frame, y, x, expected) in samples.pixels {
                // The edge of a tile may be too narrow for a patch.
                let holds = |&patch: &usize| image.grid.patch_place(patch, vision.merge) == (y / side, x / side);
                let Some(patch) = (0..patches).find(holds) else { continue };
                let pixel = &image.pixels[(frame * patches + patch) * patch_bytes + (y % side * side + x % side) * 3..];
                for (channel, expected) in expected.into_iter().enumerate() {
                    let byte = (expected - vision.pixels.offset[channel]) / vision.pixels.scale[channel];
                    errors.push((f32::from(pixel[channel]) - byte).abs());
                }
            }
            let mean = errors.iter().sum::<f32>() / errors.len() as f32;
            assert!(mean < 0.1 && errors.iter().all(|&error| error < 1.1), "{name}, {width}x{height}: {errors:?}");
        }
    }
}

#[test]
fn prompts_are_those_of_transformers() {
    for name in PROCESSORS {
        let (tokenizer, processor) = (Tokenizer::load(models::open(name).folder()).unwrap(), processor(name));
        for chat in Record::of(name).chats {
            let mut pieces = chat.text.split(processor.placeholder());
            let mut text = pieces.next().unwrap().to_owned();
            for (file, piece) in chat.files().iter().zip(pieces) {
                text += &(processor.expansion(processor.inspect(file).unwrap().grid()) + piece);
            }
            assert_eq!(tokenizer.encode(&text, false).unwrap(), chat.tokens, "{name}, {}", chat.name);
        }
    }
}

#[test]
fn an_image_without_tiles_is_only_its_overview() {
    let mut vision = models::open(IDEFICS3).vision().unwrap().clone();
    let Design::Tiled(tiled) = &mut vision.design else { panic!("idefics3 has tiles") };
    tiled.split = false;
    let processor = russet_chat::image::ImageProcessor::new(vision);
    let image = processor.prepare(&processor.inspect(&png(200, 120, 0)).unwrap()).unwrap();
    assert_eq!(image.grid, Grid { tile_rows: 0, tile_columns: 0, rows: 4, columns: 4 });
    assert_eq!(image.pixels.len(), 48 * 48 * 3);
    let expected = format!("<fake_token_around_image><global-img>{}<fake_token_around_image>", "<image>".repeat(16));
    assert_eq!(processor.expansion(image.grid), expected);
}

#[test]
fn any_proportions_give_few_tokens() {
    for name in [IDEFICS3, QWEN3_VL] {
        let checkpoint = models::open(name);
        for (width, height) in [(1, 1), (4000, 8), (8, 4000), (65_535, 1), (1, 65_535)] {
            let tokens = vision::prepare(&checkpoint, &blank(width, height)).grid.tokens();
            assert!((16..=1024).contains(&tokens), "{name}, {width}x{height}: {tokens}");
        }
    }
}

#[test]
fn only_the_same_file_is_recognised() {
    let processor = processor(IDEFICS3);
    let [red, blue, again] = [0, 1, 0].map(|seed| processor.prepare(&processor.inspect(&png(30, 30, seed)).unwrap()));
    let [red, blue, again] = [red, blue, again].map(Result::unwrap);
    assert!(Arc::ptr_eq(&red, &again));
    assert!(red.digest != blue.digest && red.pixels != blue.pixels);
}

#[test]
fn a_greatest_area_below_the_least_wins() {
    let folder = models::scratch_copy(QWEN3_VL);
    let lower = |config: &mut serde_json::Value| config["image_processor"]["max_pixels"] = 256.into();
    models::edit_json(&folder.path().join("processor_config.json"), lower);
    let checkpoint = Checkpoint::open(folder.path().to_str().unwrap(), &Default::default()).unwrap();
    for side in [8, 500] {
        // A token covers 8 by 8 pixels.
        assert_eq!(vision::prepare(&checkpoint, &blank(side, side)).grid.tokens(), 4);
    }
}
