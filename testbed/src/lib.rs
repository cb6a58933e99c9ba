//! Real nginx, Redis, backends and clients on loopback.
//!
//! ```no_run
//! use testbed::{Backend, Config, Request};
//!
//! let backend = Backend::start_ok();
//! let nginx = Config::new(
//!     "origin_limit_zone $http_x_key zone=api:1m quota=1r/m;
//!      server {
//!          listen @ADDR@;
//!          location / { origin_limit zone=api; proxy_pass http://@BACKEND@; }
//!      }",
//! )
//! .set("BACKEND", backend.addr())
//! .workers(4)
//! .start();
//!
//! let request = Request::get("/").header("X-Key", "a");
//! assert_eq!(nginx.collect_statuses(&request, 2), [200, 429]);
//! ```
//!
//! Helpers panic when they fail, unless their name starts with `try_`.
//!
//! | Environment variable | Meaning |
//! | --- | --- |
//! | `ORIGIN_LIMIT_TEST_NGINX` | the binary; `build/nginx` by default |
//! | `ORIGIN_LIMIT_TEST_MODULE` | the module; `build/ngx_http_origin_limit_module.so` by default |
//! | `ORIGIN_LIMIT_TEST_PRELOAD` | modules to load before origin_limit, separated by spaces |
//! | `ORIGIN_LIMIT_TEST_CAPABILITIES` | the capabilities that [`requires`] accepts; read at compile time |
//! | `ORIGIN_LIMIT_TEST_WRAPPER` | a command to run nginx under, such as `valgrind -q` |
//! | `ORIGIN_LIMIT_TEST_HAPROXY` | the HAProxy binary; `/usr/sbin/haproxy` by default |
//! | `ORIGIN_LIMIT_TEST_REDIS` | the Redis or Valkey binary; `redis-server` by default |

mod backend;
pub mod batch;
mod browser;
mod client;
mod clock;
mod download;
pub mod grpc;
mod haproxy;
pub mod http2;
pub mod http3;
mod message;
pub mod model_server;
mod nginx;
mod port;
pub mod process;
pub mod redis;
pub mod soak;
pub mod storm;
mod tls;
mod wait;
pub mod websocket;
mod windows;

pub use backend::{Backend, BackendResponse, Latch, ReceivedRequest};
pub use browser::Browser;
pub use client::{Connection, Request, Response, run_concurrently};
pub use clock::FakeClock;
pub use download::Download;
pub use haproxy::Haproxy;
pub use message::Headers;
pub use model_server::ModelServer;
pub use nginx::{Config, ConfigCheckResult, Nginx, module_path, nginx_path, project_root};
pub use port::Port;
pub use testbed_macros::requires;
pub use tls::Certificates;
pub use wait::{TEST_TIMEOUT, wait_for, wait_until};
pub use windows::count_max_in_window;
