//! Staggered parallel attempts, so that an unresponsive server does not delay the others.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use crate::background;

/// The delay between the starts of two consecutive attempts.
const ATTEMPT_DELAY: Duration = Duration::from_millis(100);

/// Runs `attempt` on `candidates`, and returns the first success, or the last error if all fail.
pub(super) fn race_attempts<C, T, E>(
    mut candidates: Vec<C>,
    attempt: impl Fn(C) -> Result<T, E> + Clone + Send + 'static,
) -> Result<T, E>
where
    C: Send + 'static,
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    if candidates.len() == 1 {
        return attempt(candidates.remove(0));
    }
    let (sender, results) = mpsc::channel();
    let mut last_result = Err(io::Error::other("the host name resolves to no address").into());
    for candidate in candidates {
        let (sender, attempt) = (sender.clone(), attempt.clone());
        background::spawn_thread(move || drop(sender.send(attempt(candidate))))?;
        last_result = results.recv_timeout(ATTEMPT_DELAY).unwrap_or(last_result);
        if last_result.is_ok() {
            return last_result;
        }
    }
    drop(sender);
    while last_result.is_err()
        && let Ok(result) = results.recv()
    {
        last_result = result;
    }
    last_result
}
