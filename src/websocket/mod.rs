//! WebSocket framing (RFC 6455) for a proxy that counts messages. It performs no I/O, and never
//! stores or modifies a byte that it forwards.

mod frame;
mod relay;
#[cfg(test)]
mod tests;

pub use frame::FrameError;
pub use relay::{CloseStatus, Relay, ServerRead};
