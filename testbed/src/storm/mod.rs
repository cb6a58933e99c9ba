//! Overload scenarios, measured at the backend and at the clients.

mod cold_start;
mod load;
mod origin;
mod recording;
pub mod sharing;
pub mod slot_time;

pub use cold_start::{
    BUDGET, BURST, CAPACITY, CONCURRENCY_CAP, HIT_RATE, LimiterKind, MISS_RATE, format_table,
};
pub use load::send_closed_loop;
pub use recording::{ClientGroup, ENTIRE_RUN, LoadRecording};

/// Runs `storm` to completion on a single-threaded runtime.
fn block_on<T>(storm: impl Future<Output = T>) -> T {
    rlimit::increase_nofile_limit(16_384).expect("failed to raise RLIMIT_NOFILE");
    // Grow the file descriptor table in advance, because Linux stalls a multithreaded process on
    // each resize.
    let high_descriptor = nix::fcntl::fcntl(
        std::io::stderr(),
        nix::fcntl::FcntlArg::F_DUPFD_CLOEXEC(12_000),
    );
    let _ = high_descriptor.map(nix::unistd::close);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime
        .expect("failed to build the Tokio runtime")
        .block_on(storm)
}
