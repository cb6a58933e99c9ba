//! Compiles the C accessors against the nginx that the module is built for.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "nginx")]
    compile_accessors();
}

#[cfg(feature = "nginx")]
fn compile_accessors() {
    const SOURCES: &[&str] = &[
        "src/nginx/sys/accessors.c",
        "src/nginx/sys/body.c",
        "src/nginx/sys/keepalive.c",
        "src/nginx/sys/stream.c",
        "src/nginx/sys/udp.c",
        "src/nginx/sys/upstream.c",
    ];
    let includes = std::env::var_os("DEP_NGINX_INCLUDE").expect("nginx-sys names its includes");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
    }
    // nginx lists this directory only if it is configured with `--with-stream`.
    let stream_directory = (std::env::split_paths(&includes))
        .find(|directory| directory.ends_with("src/core"))
        .expect("nginx-sys includes src/core")
        .with_file_name("stream");
    cc::Build::new()
        .files(SOURCES)
        .includes(std::env::split_paths(&includes))
        .include(stream_directory)
        .flag("-Wno-unused-parameter")
        .compile("accessors");
}
