//! One browser for all concurrent tests, because its start costs more CPU time than a test.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use testbed::Browser;

/// The browser exits when no test holds it or waits for it.
static RUNNING_BROWSER: Mutex<Weak<Browser>> = Mutex::new(Weak::new());
static ACCESS_LOCK: Mutex<()> = Mutex::new(());

/// Exclusive access to the shared browser.
pub struct SharedBrowser {
    browser: Arc<Browser>,
    _access: MutexGuard<'static, ()>,
}

impl SharedBrowser {
    /// Waits for the browser, and returns it with a blank page in a desktop viewport.
    pub fn acquire() -> Self {
        let browser = {
            let mut running = RUNNING_BROWSER
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            let browser = running
                .upgrade()
                .unwrap_or_else(|| Arc::new(Browser::start()));
            *running = Arc::downgrade(&browser);
            browser
        };
        let _access = ACCESS_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        browser.open("about:blank");
        browser.resize(1280, 900);
        browser.move_pointer_to_origin();
        browser.take_console_errors();
        Self { browser, _access }
    }
}

impl Deref for SharedBrowser {
    type Target = Browser;

    fn deref(&self) -> &Browser {
        &self.browser
    }
}
