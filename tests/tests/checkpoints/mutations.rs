//! Damaged and extreme files. Each is refused with its cause or gives a model that runs, in little memory.

use std::alloc::System;
use std::error::Error;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use russet_chat::{ChatTemplate, Tokenizer};
use russet_model::vision::Tower;
use russet_tests::models::{FAMILIES, GPT_OSS_MLX, MISTRAL_MLX, QWEN3_5_MOE_MLX};
use russet_tests::vision::{IDEFICS3, QWEN3_5_VISION, QWEN3_VL};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use super::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// It also covers what other tests allocate meanwhile.
const MEMORY_BYTES: usize = 1 << 30;
const CASES: usize = 300;
const OTHERS: [&str; 8] =
    [TINY_F16, TINY_MIXED, MISTRAL_MLX, GPT_OSS_MLX, QWEN3_5_MOE_MLX, IDEFICS3, QWEN3_VL, QWEN3_5_VISION];

type Use = fn(&Path) -> Result<(), Box<dyn Error>>;

fn run_model(folder: &Path) -> Result<(), Box<dyn Error>> {
    let backend = || CpuBackend::new(CpuOptions { threads: Some(NonZeroUsize::MIN), isa: None });
    let checkpoint = Checkpoint::open(folder.to_str().unwrap(), &OpenOptions::default())?;
    assert!(checkpoint.weight_bytes(true) < MEMORY_BYTES);
    match checkpoint.has_head() {
        true => Model::load_with_head(&checkpoint, &checkpoint.head()?, &mut backend()?)?,
        false => Model::load(&checkpoint, &mut backend()?)?,
    };
    Tower::load(&checkpoint, &mut backend()?)?;
    let logits = Teacher::new(&checkpoint, backend()?).logits(&[5, 300, 77], 2, 2);
    assert_eq!(logits[0].len(), checkpoint.config().vocab_size);
    Ok(())
}

fn run_tokenizer(folder: &Path) -> Result<(), Box<dyn Error>> {
    let tokenizer = Tokenizer::load(folder)?;
    ChatTemplate::load(folder, &tokenizer)?;
    // A tokenizer may load, and lack a byte of the text.
    tokenizer.encode("a lamp<|im_end|>", true).ok();
    Ok(())
}

/// Has `mutate` rewrite one of `files` in a checkpoint, many times over. It says what it did. `run` must refuse some of
/// the results, and take some.
fn check(files: &[&str], run: Use, mutate: impl Fn(&mut Vec<u8>, &mut Rng) -> String) {
    let copies: Vec<_> = FAMILIES.into_iter().chain(OTHERS).map(|name| (name, models::scratch_copy(name))).collect();
    let paths = copies.iter().flat_map(|(name, copy)| files.iter().map(move |file| (name, copy.path().join(file))));
    let paths: Vec<_> = paths.filter(|(_, path)| path.exists()).collect();
    let (mut random, mut refused, mut faults) = (Rng::with_seed(9), 0, Vec::new());
    for _ in 0..CASES {
        let (name, path) = &paths[random.usize(..paths.len())];
        let (folder, original) = (path.parent().unwrap(), fs::read(path).unwrap());
        let mut bytes = original.clone();
        let change = mutate(&mut bytes, &mut random);
        fs::write(path, bytes).unwrap();

        let region = Region::new(ALLOCATOR);
        let outcome = catch_unwind(AssertUnwindSafe(|| run(folder).map_err(|error| error.to_string())));
        refused += usize::from(matches!(outcome, Ok(Err(_))));
        let fault = match outcome {
            _ if region.change().bytes_allocated > MEMORY_BYTES => Some("it took too much memory".to_owned()),
            Err(_) => Some("it panicked".to_owned()),
            Ok(Err(error)) if !error.contains(folder.to_str().unwrap()) || error.len() > 1000 => Some(error),
            Ok(_) => None,
        };
        faults.extend(fault.map(|fault| format!("{name}, {:?}, {change}: {fault}", path.file_name().unwrap())));
        fs::write(path, original).unwrap();
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!((1..CASES).contains(&refused), "{refused} of {CASES} were refused");
}

/// A value that is extreme, of another type, or close to `old`.
fn replacement(old: &Value, random: &mut Rng) -> Value {
    let near = old
        .as_u64()
        .map(|old| old.min(1 << 40))
        .map_or(json!(2), |old| json!([old / 2, old + 1, old * 2][random.usize(..3)]));
    let numbers = json!([0, 1, 3, -1, 0.5, 1e-45, 3e38, 1e300, 4096, 1 << 20, u32::MAX, u64::MAX]);
    let others = json!([null, true, false, "", "é".repeat(9), "../a", "U8", "F16", [], [0], [u32::MAX, u32::MAX], {}]);
    match random.u8(..4) {
        0 => near,
        1 => others[random.usize(..12)].clone(),
        _ => numbers[random.usize(..12)].clone(),
    }
}

/// Replaces or removes something within `value`.
fn mutate_within(value: &mut Value, random: &mut Rng) -> String {
    let (place, part) = match value {
        Value::Object(map) if !map.is_empty() => {
            let key = map.keys().nth(random.usize(..map.len())).unwrap().clone();
            if random.u8(..12) == 0 {
                map.remove(&key);
                return format!("/{key} removed");
            }
            (key.clone(), &mut map[&key])
        }
        Value::Array(items) if !items.is_empty() => {
            let index = random.usize(..items.len());
            (index.to_string(), &mut items[index])
        }
        _ => {
            *value = replacement(value, random);
            return format!(" = {value}");
        }
    };
    if random.u8(..12) == 0 {
        *part = replacement(part, random);
        return format!("/{place} = {part}");
    }
    format!("/{place}{}", mutate_within(part, random))
}

fn mutate_json(bytes: &mut Vec<u8>, random: &mut Rng) -> String {
    let mut value = serde_json::from_slice(bytes).unwrap();
    let changes: Vec<_> = (0..random.usize(1..3)).map(|_| mutate_within(&mut value, random)).collect();
    *bytes = value.to_string().into();
    changes.join(" and ")
}

/// Cuts a file short, or changes one of its first bytes.
fn mutate_bytes(bytes: &mut Vec<u8>, random: &mut Rng) -> String {
    let reach = bytes.len().min(1 << random.u8(3..20));
    let at = random.usize(..reach);
    if random.u8(..4) == 0 {
        bytes.truncate(at);
        return format!("cut at {at}");
    }
    bytes[at] = random.u8(..);
    format!("byte {at} = {}", bytes[at])
}

#[test]
fn model_configs() {
    check(&["config.json"], run_model, mutate_json);
}

#[test]
fn indexes_and_other_configs() {
    check(
        &[INDEX, "generation_config.json", "processor_config.json", "preprocessor_config.json"],
        run_model,
        mutate_json,
    );
}

#[test]
fn tokenizer_configs() {
    check(&["tokenizer_config.json", "tokenizer.json"], run_tokenizer, mutate_json);
}

#[test]
fn safetensors_headers() {
    check(&[WEIGHTS, SHARDS[1]], run_model, |bytes, random| {
        let end = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        let mut header = bytes[8..end].to_vec();
        let change = mutate_json(&mut header, random);
        bytes.splice(..end, (header.len() as u64).to_le_bytes().into_iter().chain(header));
        change
    });
}

#[test]
fn bytes_of_any_file() {
    check(&[WEIGHTS, SHARDS[1], INDEX, "config.json"], run_model, mutate_bytes);
}
