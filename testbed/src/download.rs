//! A download that runs in the background, and counts its bytes.

use std::io::Read;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Connection, Request};

pub struct Download {
    socket: TcpStream,
    byte_count: Arc<AtomicU64>,
    reader: JoinHandle<()>,
}

impl Download {
    /// Sends `request`, and reads until the server closes `connection` or the result is dropped.
    pub fn start(mut connection: Connection, request: &Request) -> Self {
        connection.write(request);
        let socket = (connection.stream().get_ref().try_clone()).expect("failed to clone a socket");
        let byte_count = Arc::<AtomicU64>::default();
        let counter = Arc::clone(&byte_count);
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 256 << 10];
            while let Ok(length @ 1..) = connection.stream().read(&mut buffer) {
                counter.fetch_add(length as u64, Relaxed);
            }
        });
        Self {
            socket,
            byte_count,
            reader,
        }
    }

    /// Returns the bytes received so far, including the response header.
    pub fn get_byte_count(&self) -> u64 {
        self.byte_count.load(Relaxed)
    }

    pub fn is_closed(&self) -> bool {
        self.reader.is_finished()
    }

    /// Returns the throughput of each of `downloads` during the next `duration`, in bytes per second.
    pub fn measure_rates(downloads: &[Self], duration: Duration) -> Vec<f64> {
        let start_counts = Vec::from_iter(downloads.iter().map(Self::get_byte_count));
        let start = Instant::now();
        thread::sleep(duration);
        let seconds = start.elapsed().as_secs_f64();
        let get_rate = |(download, start_count): (&Self, u64)| {
            (download.get_byte_count() - start_count) as f64 / seconds
        };
        downloads.iter().zip(start_counts).map(get_rate).collect()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
