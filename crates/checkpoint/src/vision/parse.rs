//! Reading a [`Vision`]. Absent keys take transformers' defaults, on which published configs rely.

use std::path::Path;

use super::{Design, Filter, Pixels, Tiled, Vision, Whole};
use crate::config::{self, Config};
use crate::error::Result;
use crate::fields::Fields;
use crate::layout::{PREPROCESSOR_CONFIG, PROCESSOR_CONFIG};

/// Qwen's processor defaults to the statistics of CLIP's training images.
const CLIP_MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const CLIP_DEVIATION: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];

/// The objects that describe an encoder.
struct Sources<'a> {
    model: &'a Fields,
    text: &'a Config,
    tower: Fields,
    /// `processor_config.json`.
    processor: Option<Fields>,
    /// The settings of the image processor.
    images: Fields,
}

impl Vision {
    /// `None` for a model without an encoder, and for one that was saved without its image processor.
    pub(crate) fn read(folder: &Path, model: &Fields, text: &Config) -> Result<Option<Self>> {
        let parse: fn(&Sources<'_>) -> Result<Self> = match model.get::<String>("model_type")?.as_deref() {
            Some("idefics3" | "smolvlm") => tiled,
            Some("qwen3_vl") => |sources| whole(sources, 151_655, deep_stack(&sources.tower)?),
            Some("qwen3_5" | "qwen3_5_moe") => |sources| whole(sources, 248_056, Vec::new()),
            _ => return Ok(None),
        };
        // transformers 5 saves the image processor within the processor's file, and 4 in a file of its own.
        let processor = Fields::read_if_present(&folder.join(PROCESSOR_CONFIG))?;
        let images = match processor.as_ref().map(|processor| processor.object("image_processor")).transpose()? {
            Some(Some(nested)) => Some(nested),
            _ => Fields::read_if_present(&folder.join(PREPROCESSOR_CONFIG))?,
        };
        let (Some(tower), Some(images)) = (model.object("vision_config")?, images) else { return Ok(None) };
        images.only("do_resize", true)?;
        parse(&Sources { model, text, tower, processor, images }).map(Some)
    }
}

fn tiled(sources: &Sources<'_>) -> Result<Vision> {
    let Sources { model, text, tower, processor, images } = sources;
    tower.only("num_channels", 3)?;
    let tile_size = tower.size("image_size")?.unwrap_or(224);
    let patch_size = tower.size("patch_size")?.unwrap_or(32);
    let merge = model.size("scale_factor")?.unwrap_or(2);
    let position_side = tile_size / patch_size;
    if position_side == 0 || !position_side.is_multiple_of(merge) {
        return Err(model.error("scale_factor", format!("it must divide the {position_side} patches of a tile's side")));
    }
    if length_within(images, "max_image_size", "longest_edge")?.unwrap_or(364) != tile_size {
        return Err(images.error("max_image_size", format!("the encoder takes tiles of {tile_size} pixels")));
    }
    if let Some(processor) = processor {
        processor.only("image_seq_len", (position_side / merge).pow(2))?;
    }
    let longest_edge = match images.object("size")? {
        Some(size) => size.require("longest_edge", Fields::size)?,
        None => 4 * 364,
    };
    let split = images.get("do_image_splitting")?.unwrap_or(true);
    let hidden_size = tower.size("hidden_size")?.unwrap_or(1152);
    Ok(Vision {
        image_token: image_token(sources, 128_257)?,
        design: Design::Tiled(Tiled { longest_edge, tile_size, split }),
        pixels: pixels(images, Filter::Lanczos, [0.5; 3], [0.5; 3])?,
        patch_size,
        merge,
        position_side,
        hidden_size,
        intermediate_size: tower.size("intermediate_size")?.unwrap_or(3072),
        layers: tower.size("num_hidden_layers")?.unwrap_or(12),
        heads: heads(tower, "num_attention_heads", hidden_size, 1)?,
        norm_epsilon: tower.positive("layer_norm_eps")?.unwrap_or(1e-6),
        exact_gelu: exact_gelu(tower)?,
        output_size: text.hidden_size,
    })
}

fn whole(sources: &Sources<'_>, default_image_token: u32, deep_stack: Vec<usize>) -> Result<Vision> {
    let Sources { text, tower, images, .. } = sources;
    tower.only("in_channels", 3)?;
    tower.only("out_hidden_size", text.hidden_size)?;
    let shared = |tower_key, images_key, default| {
        let size = tower.size(tower_key)?.unwrap_or(default);
        images.only(images_key, size).map(|()| size)
    };
    let area = |older_key, key, default| -> Result<usize> {
        Ok(images.length(older_key)?.or(length_within(images, "size", key)?).unwrap_or(default))
    };
    let positions = tower.size("num_position_embeddings")?.unwrap_or(2304);
    if positions.isqrt().pow(2) != positions {
        return Err(tower.error("num_position_embeddings", "it must be a square"));
    }
    let rope = tower.overlaid("rope_parameters")?;
    if rope.get::<String>("rope_type")?.is_some_and(|name| name != "axial" && name != "default") {
        return Err(rope.error("rope_type", "only \"axial\" is supported"));
    }
    let max_pixels = area("max_pixels", "longest_edge", 28 * 28 * 1280)?;
    // People lower the greatest area to make images cheaper, and leave the least as it was.
    let min_pixels = area("min_pixels", "shortest_edge", 56 * 56)?.min(max_pixels);
    let hidden_size = tower.size("hidden_size")?.unwrap_or(1152);
    Ok(Vision {
        image_token: image_token(sources, default_image_token)?,
        design: Design::Whole(Whole {
            min_pixels,
            max_pixels,
            temporal_patch_size: shared("temporal_patch_size", "temporal_patch_size", 2)?,
            rope_theta: config::theta(&rope)?,
            deep_stack,
        }),
        pixels: pixels(images, Filter::Bicubic, CLIP_MEAN, CLIP_DEVIATION)?,
        patch_size: shared("patch_size", "patch_size", 16)?,
        merge: shared("spatial_merge_size", "merge_size", 2)?,
        position_side: positions.isqrt(),
        hidden_size,
        intermediate_size: tower.size("intermediate_size")?.unwrap_or(4304),
        layers: depth(tower)?,
        // A head turns in pairs, on two axes.
        heads: heads(tower, "num_heads", hidden_size, 4)?,
        norm_epsilon: 1e-6,
        exact_gelu: exact_gelu(tower)?,
        output_size: text.hidden_size,
    })
}

fn depth(tower: &Fields) -> Result<usize> {
    Ok(tower.size("depth")?.unwrap_or(27))
}

fn deep_stack(tower: &Fields) -> Result<Vec<usize>> {
    const KEY: &str = "deepstack_visual_indexes";
    let (layers, depth): (Vec<usize>, _) = (tower.get(KEY)?.unwrap_or_else(|| vec![8, 16, 24]), depth(tower)?);
    if !layers.is_sorted_by(|a, b| a < b) || layers.last().is_some_and(|&last| last >= depth) {
        return Err(tower.error(KEY, format!("they must ascend, and be among the encoder's {depth} layers")));
    }
    Ok(layers)
}

fn image_token(Sources { model, text, .. }: &Sources<'_>, default: u32) -> Result<u32> {
    match model.get("image_token_id")?.unwrap_or(default) {
        token if (token as usize) < text.vocab_size => Ok(token),
        _ => Err(model.error("image_token_id", format!("it must be among the {} tokens", text.vocab_size))),
    }
}

/// The number of heads, whose width must be a multiple of `unit`.
fn heads(tower: &Fields, key: &str, hidden_size: usize, unit: usize) -> Result<usize> {
    match tower.size(key)?.unwrap_or(16) {
        heads if hidden_size.is_multiple_of(heads * unit) => Ok(heads),
        heads => Err(tower.error(key, format!("the width, {hidden_size}, must be a multiple of {}", heads * unit))),
    }
}

fn exact_gelu(tower: &Fields) -> Result<bool> {
    match tower.get::<String>("hidden_act")?.as_deref() {
        None | Some("gelu_pytorch_tanh" | "gelu_new") => Ok(false),
        Some("gelu") => Ok(true),
        Some(_) => Err(tower.error("hidden_act", "the supported activations are: gelu, gelu_new, gelu_pytorch_tanh")),
    }
}

fn length_within(fields: &Fields, object: &str, key: &str) -> Result<Option<usize>> {
    fields.object(object)?.map_or(Ok(None), |object| object.length(key))
}

/// The arguments after `images` are the defaults.
fn pixels(images: &Fields, filter: Filter, mean: [f32; 3], deviation: [f32; 3]) -> Result<Pixels> {
    let filter = match images.get::<u32>("resample")? {
        None => filter,
        Some(1) => Filter::Lanczos,
        Some(2) => Filter::Bilinear,
        Some(3) => Filter::Bicubic,
        Some(_) => return Err(images.error("resample", "it must be 1 (Lanczos), 2 (bilinear) or 3 (bicubic)")),
    };
    let factor = match images.get("do_rescale")? {
        Some(false) => 1.0,
        _ => images.positive("rescale_factor")?.unwrap_or(1.0 / 255.0),
    };
    let by_channel = |key| images.get::<f32>(key).map(|all| all.map(|all| [all; 3])).or_else(|_| images.get(key));
    let (mean, deviation) = match images.get("do_normalize")? {
        Some(false) => ([0.0; 3], [1.0; 3]),
        _ => (by_channel("image_mean")?.unwrap_or(mean), by_channel("image_std")?.unwrap_or(deviation)),
    };
    if deviation.iter().any(|&deviation| deviation <= 0.0) {
        return Err(images.error("image_std", "each must be above 0"));
    }
    let offset = std::array::from_fn(|channel| -mean[channel] / deviation[channel]);
    Ok(Pixels { filter, scale: deviation.map(|deviation| factor / deviation), offset })
}
