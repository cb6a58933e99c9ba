//! A simulated backend with a fixed capacity. Under overload it slows down and returns errors.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::load::read_head;

/// A request fails if no handler becomes free within this time.
const QUEUE_TIMEOUT: Duration = Duration::from_millis(400);
/// The relative increase in service time for each in-flight request above `handler_count`.
const SLOWDOWN_PER_EXCESS_REQUEST: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub struct OriginModel {
    pub handler_count: usize,
    pub service_time: Duration,
}

impl OriginModel {
    /// Returns the maximum throughput without overload or degradation, in requests per second.
    pub const fn capacity(self) -> u32 {
        (self.handler_count as u128 * 1000 / self.service_time.as_millis()) as u32
    }
}

/// One request, as recorded by the origin.
#[derive(Clone, Copy, Debug)]
pub struct OriginRequest {
    pub arrived_at: Instant,
    /// The number of requests in flight on arrival, including this one.
    pub concurrency: usize,
    pub has_failed: bool,
    /// The time for which it occupied a handler.
    pub busy_time: Duration,
}

#[derive(Default)]
struct OriginState {
    in_flight: usize,
    is_degraded: bool,
    origin_requests: Vec<OriginRequest>,
}

pub(super) struct Origin {
    pub addr: SocketAddr,
    pub model: OriginModel,
    handlers: Semaphore,
    state: Mutex<OriginState>,
}

impl Origin {
    /// Starts the server on the current runtime. It stops when the runtime is dropped.
    pub fn start(model: OriginModel) -> io::Result<Arc<Self>> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let listener = socket.listen(4096)?;
        let origin = Arc::new(Self {
            addr: listener.local_addr()?,
            model,
            handlers: Semaphore::new(model.handler_count),
            state: Mutex::default(),
        });
        let server = origin.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve_connection(stream));
            }
        });
        Ok(origin)
    }

    /// Doubles the service time while `is_degraded` is true.
    pub fn set_degraded(&self, is_degraded: bool) {
        self.state.lock().unwrap().is_degraded = is_degraded;
    }

    pub fn take_requests(&self) -> Vec<OriginRequest> {
        std::mem::take(&mut self.state.lock().unwrap().origin_requests)
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            read_head(&mut stream).await?;
            let status = if self.process_request().await {
                200
            } else {
                500
            };
            let reply = format!("HTTP/1.1 {status} \r\nContent-Length: 2\r\n\r\nok");
            stream.write_all(reply.as_bytes()).await?;
        }
    }

    async fn process_request(&self) -> bool {
        let (arrived_at, concurrency) = {
            let mut state = self.state.lock().unwrap();
            state.in_flight += 1;
            (Instant::now(), state.in_flight)
        };
        let handler = timeout(QUEUE_TIMEOUT, self.handlers.acquire()).await;
        let (has_failed, started_at) = (handler.is_err(), Instant::now());
        if !has_failed {
            sleep(self.compute_service_time()).await;
        }
        let mut state = self.state.lock().unwrap();
        state.in_flight -= 1;
        state.origin_requests.push(OriginRequest {
            arrived_at,
            concurrency,
            has_failed,
            busy_time: started_at.elapsed(),
        });
        !has_failed
    }

    fn compute_service_time(&self) -> Duration {
        let state = self.state.lock().unwrap();
        let slowdown = 1.0
            + SLOWDOWN_PER_EXCESS_REQUEST
                * state.in_flight.saturating_sub(self.model.handler_count) as f64;
        self.model
            .service_time
            .mul_f64(slowdown * if state.is_degraded { 2.0 } else { 1.0 })
    }
}
