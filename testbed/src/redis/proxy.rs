//! A TCP proxy that injects network faults between nginx and Redis.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Forwards TCP connections until it is dropped.
pub struct Proxy {
    addr: SocketAddr,
    state: Arc<ProxyState>,
}

#[derive(Default)]
struct ProxyState {
    is_stopped: AtomicBool,
    is_partitioned: AtomicBool,
    server: Mutex<Option<SocketAddr>>,
    one_way_delay: Mutex<Duration>,
    drop_reply_pattern: Mutex<Option<Vec<u8>>>,
    /// Whether `drop_reply_pattern` stays set after a match.
    is_pattern_persistent: AtomicBool,
    rewrite: Mutex<Option<(String, String)>>,
    sockets: Mutex<Vec<TcpStream>>,
    /// A read fails with a probability of 1 in this number, unless it is 0.
    loss_interval: AtomicU32,
}

impl Proxy {
    pub fn start(server: SocketAddr) -> Self {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("failed to bind a loopback port");
        let proxy = Self {
            addr: listener
                .local_addr()
                .expect("failed to get the listener's address"),
            state: Arc::default(),
        };
        proxy.set_target(server);
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !state.is_stopped.load(SeqCst))
            {
                if !state.is_partitioned.load(SeqCst)
                    && let Some(server) = *state.server.lock().unwrap()
                    && let Ok(server) = TcpStream::connect(server)
                {
                    let _ = forward_connection(client, server, &state);
                }
            }
        });
        proxy
    }

    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.addr)
    }

    /// Forwards new connections to `server`, which simulates a DNS change.
    pub fn set_target(&self, server: SocketAddr) {
        *self.state.server.lock().unwrap() = Some(server);
    }

    pub fn set_round_trip_time(&self, round_trip_time: Duration) {
        *self.state.one_way_delay.lock().unwrap() = round_trip_time / 2;
    }

    /// Makes about 1 in `interval` reads of either direction fail, or none if it is 0. The data is
    /// delayed by 200 ms, or dropped with the connection, or dropped with all that follows.
    pub fn set_loss_interval(&self, interval: u32) {
        self.state.loss_interval.store(interval, SeqCst);
    }

    /// Replaces the first occurrence of `pattern` in each read from the server with `replacement`.
    pub fn rewrite_replies(&self, pattern: &str, replacement: &str) {
        *self.state.rewrite.lock().unwrap() = Some((pattern.into(), replacement.into()));
    }

    /// Closes all open connections. New connections are still accepted.
    pub fn close_connections(&self) {
        for socket in self.state.sockets.lock().unwrap().drain(..) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Closes all open connections, and rejects new ones until [`heal`](Self::heal).
    pub fn start_partition(&self) {
        self.state.is_partitioned.store(true, SeqCst);
        self.close_connections();
    }

    pub fn end_partition(&self) {
        self.state.is_partitioned.store(false, SeqCst);
    }

    /// Forwards the next command that contains `text`, then drops its reply and closes the
    /// connection.
    pub fn drop_reply_to(&self, text: &str) {
        *self.state.drop_reply_pattern.lock().unwrap() = Some(text.into());
    }

    /// Like [`drop_reply_to`](Self::drop_reply_to) for every such command, until `text` is `None`.
    pub fn drop_all_replies_to(&self, text: Option<&str>) {
        (self.state.is_pattern_persistent).store(text.is_some(), SeqCst);
        *self.state.drop_reply_pattern.lock().unwrap() = text.map(Into::into);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, SeqCst);
        let _ = TcpStream::connect(self.addr);
        self.close_connections();
    }
}

fn forward_connection(
    client: TcpStream,
    server: TcpStream,
    state: &Arc<ProxyState>,
) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    state.sockets.lock().unwrap().push(client.try_clone()?);
    let should_drop_reply = Arc::new(AtomicBool::new(false));
    let (request_state, drop_reply_flag) = (state.clone(), should_drop_reply.clone());
    forward_stream(
        client.try_clone()?,
        server.try_clone()?,
        state,
        move |command| {
            let mut pattern = request_state.drop_reply_pattern.lock().unwrap();
            if let Some(text) = &*pattern
                && command.windows(text.len()).any(|window| window == text)
            {
                drop_reply_flag.store(true, SeqCst);
                pattern.take_if(|_| !request_state.is_pattern_persistent.load(SeqCst));
            }
            true
        },
    );
    let reply_state = state.clone();
    forward_stream(server, client, state, move |reply| {
        if let Some((pattern, replacement)) = &*reply_state.rewrite.lock().unwrap()
            && let Some(offset) = reply
                .windows(pattern.len())
                .position(|window| window == pattern.as_bytes())
        {
            reply.splice(offset..offset + pattern.len(), replacement.bytes());
        }
        !should_drop_reply.load(SeqCst)
    });
    Ok(())
}

/// Copies `source` to `destination` with `one_way_delay`, until EOF or until `filter` returns
/// false.
fn forward_stream(
    mut source: TcpStream,
    mut destination: TcpStream,
    state: &Arc<ProxyState>,
    filter: impl Fn(&mut Vec<u8>) -> bool + Send + 'static,
) {
    let (sender, receiver) = mpsc::channel::<(Instant, Vec<u8>)>();
    let state = state.clone();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
            let mut deliver_at = Instant::now() + *state.one_way_delay.lock().unwrap();
            let loss_interval = state.loss_interval.load(SeqCst);
            match (loss_interval > 0).then(|| fastrand::u32(..3 * loss_interval)) {
                Some(0) => deliver_at += Duration::from_millis(200),
                Some(1) => break,
                Some(2) => {
                    let _ = std::io::copy(&mut source, &mut std::io::sink());
                    break;
                }
                _ => {}
            }
            let mut bytes = buffer[..byte_count].to_vec();
            if !filter(&mut bytes) || sender.send((deliver_at, bytes)).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        let _ = receiver.iter().try_for_each(|(deliver_at, bytes)| {
            thread::sleep(deliver_at.saturating_duration_since(Instant::now()));
            destination.write_all(&bytes)
        });
        let _ = destination.shutdown(Shutdown::Both);
    });
}
