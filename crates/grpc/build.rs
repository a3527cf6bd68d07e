//! Generates the messages and the client, with no `protoc`.

use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    // `proto` is a link to the workspace's folder; `cargo package` stores the files behind it.
    println!("cargo::rerun-if-changed=proto/russet/v1/inference.proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).open_file("russet/v1/inference.proto")?;
    let descriptors = PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    let client = tonic_prost_build::configure().build_transport(false).build_server(false).btree_map(".");
    client.compile_fds_with_config(compiler.file_descriptor_set(), messages)?;
    Ok(())
}
