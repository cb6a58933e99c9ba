//! Open-loop and closed-loop HTTP load generators.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep_until, timeout};

use crate::{Request, Response, TEST_TIMEOUT};

type Stream = BufReader<TcpStream>;

/// The timing and result of one request, as recorded by its client.
#[derive(Clone, Copy, Debug)]
pub struct ClientResult {
    pub sent_at: Instant,
    pub completed_at: Instant,
    pub is_success: bool,
}

/// The distribution of request arrivals, with its rate per second.
#[derive(Clone, Copy)]
pub(super) enum ArrivalProcess {
    Uniform(u32),
    /// Exponentially distributed intervals, which model many independent clients.
    Poisson(u32),
}

/// Sends requests to random `servers` for `duration`, regardless of response times, and waits for
/// all responses.
pub(super) async fn send_open_loop(
    servers: &[SocketAddr],
    arrivals: ArrivalProcess,
    duration: Duration,
    target: impl Fn(u32) -> String,
) -> Vec<ClientResult> {
    let idle_connections: Vec<Arc<_>> = servers.iter().map(|_| Arc::default()).collect();
    let (start, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
    let (mut clients, mut offset) = (JoinSet::new(), Duration::ZERO);
    for index in (0..).take_while(|_| start.elapsed() < duration) {
        let server_index = rng.usize(..servers.len());
        let (server, idle_connections) = (
            servers[server_index],
            Arc::clone(&idle_connections[server_index]),
        );
        let request = Request::get(target(index));
        clients.spawn(async move {
            let sent_at = Instant::now();
            let status = timeout(
                TEST_TIMEOUT,
                send_request(server, &idle_connections, &request),
            )
            .await;
            ClientResult {
                sent_at,
                completed_at: Instant::now(),
                is_success: matches!(status, Ok(Ok(200))),
            }
        });
        offset += Duration::from_secs_f64(match arrivals {
            ArrivalProcess::Uniform(rate) => 1.0 / f64::from(rate),
            ArrivalProcess::Poisson(rate) => -(1.0 - rng.f64()).ln() / f64::from(rate),
        });
        sleep_until((start + offset).into()).await;
    }
    clients.join_all().await
}

async fn send_request(
    server: SocketAddr,
    idle_connections: &Mutex<Vec<Stream>>,
    request: &Request,
) -> io::Result<u16> {
    let reused = idle_connections.lock().unwrap().pop();
    let mut stream = match reused {
        Some(stream) => stream,
        None => BufReader::new(TcpStream::connect(server).await?),
    };
    stream.write_all(&request.to_bytes()).await?;
    let response = Response::read(&mut read_head(&mut stream).await?.as_slice(), true)?;
    let content_length = response
        .header("Content-Length")
        .and_then(|text| text.parse().ok());
    let mut body = vec![0; content_length.ok_or(io::ErrorKind::InvalidData)?];
    stream.read_exact(&mut body).await?;
    if response.header("Connection") != Some("close") {
        idle_connections.lock().unwrap().push(stream);
    }
    Ok(response.status)
}

pub(super) async fn read_head(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if stream.read_until(b'\n', &mut head).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

/// Keeps `client_count` requests in flight, each on its own connection. Calls `on_checkpoint` after
/// the warm-up, and again after `response_count` more responses.
pub fn send_closed_loop(
    server: SocketAddr,
    client_count: usize,
    response_count: usize,
    target: fn(usize) -> String,
    mut on_checkpoint: impl FnMut(),
) {
    super::block_on(async {
        let (result_sender, mut results) = tokio::sync::mpsc::unbounded_channel();
        let mut client_tasks = JoinSet::new();
        for client in 0..client_count {
            let stream = TcpStream::connect(server)
                .await
                .expect("failed to connect to the server");
            let (idle_connections, result_sender) = (
                Mutex::new(vec![BufReader::new(stream)]),
                result_sender.clone(),
            );
            client_tasks.spawn(async move {
                let request = Request::get(target(client));
                while result_sender
                    .send(send_request(server, &idle_connections, &request).await)
                    .is_ok()
                {}
            });
        }
        // Discard the responses that arrived while other clients were connecting.
        while results.try_recv().is_ok() {}
        for expected_count in [client_count.max(1000), response_count] {
            for _ in 0..expected_count {
                let status = results.recv().await.expect("all client tasks have exited");
                assert_eq!(status.expect("a request failed"), 200);
            }
            on_checkpoint();
        }
    });
}
