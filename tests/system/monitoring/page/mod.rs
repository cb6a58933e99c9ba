//! The status page in a real browser.

mod billing;
mod examples;
mod lists;
mod lookups;
mod overview;
mod safety;
mod shared_browser;
mod writes;

use testbed::{BackendResponse, Browser, wait_until};

use self::shared_browser::SharedBrowser;
use super::*;

const PHONE_SIZE: (u32, u32) = (390, 844);

fn get_page_url(nginx: &Nginx) -> String {
    format!("http://{}/status", nginx.addr3())
}

fn open_page(browser: &Browser, url: &str) {
    browser.open(url);
    browser.wait_for_text("#connection", "live");
}

/// Returns the value of `expression`, in which `$` is `querySelector`, and `$$` returns an array.
fn evaluate(browser: &Browser, expression: &str) -> Value {
    browser.execute_script(&format!(
        "const $ = (selector) => document.querySelector(selector);
         const $$ = (selector) => [...document.querySelectorAll(selector)];
         return {expression}"
    ))
}

fn select_zone(browser: &Browser, zone: &str) {
    browser.click(&format!("#zone option[value={zone:?}]"));
}

/// Waits until the key's state contains `text`, and returns its severity.
#[track_caller]
fn wait_for_state(browser: &Browser, text: &str) -> Value {
    browser.wait_for_text("#answer", text);
    evaluate(browser, "$('#answer').className")
}

fn look_up_key(browser: &Browser, key: &str) {
    browser.type_into("#key", &format!("{key}\n"));
}

/// Clicks the button `selector`, and confirms the dialog that it opens.
#[track_caller]
fn click_and_confirm(browser: &Browser, selector: &str) {
    browser.click(selector);
    browser.wait_for_text("dialog[open]", "Cancel");
    browser.click("#proceed");
}

fn list_visible_ids(browser: &Browser, selector: &str) -> Value {
    let expression =
        format!("$$({selector:?}).filter((node) => node.checkVisibility()).map(({{id}}) => id)");
    evaluate(browser, &expression)
}

fn is_focused(browser: &Browser, selector: &str) -> bool {
    evaluate(
        browser,
        &format!("document.activeElement.matches({selector:?})"),
    ) == true
}

/// Presses Tab until the focus is on `selector`.
#[track_caller]
fn tab_to(browser: &Browser, selector: &str) {
    for _ in 0..100 {
        if is_focused(browser, selector) {
            return;
        }
        browser.press_keys("\t");
    }
    panic!("Tab never reaches {selector}");
}

#[track_caller]
fn assert_no_horizontal_overflow(browser: &Browser) {
    let expression = "$$('html, .card').filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.tagName)";
    assert_eq!(evaluate(browser, expression), json!([]));
}

/// Fails the page's next call with `action` after the node has executed it.
fn lose_first_response_to(browser: &Browser, action: &str) {
    browser.execute_script(&format!(
        "const originalFetch = fetch;
         window.fetch = async (url, options) => {{
             const response = await originalFetch(url, options);
             if (JSON.parse(options.body ?? '{{}}').action !== '{action}') return response;
             window.fetch = originalFetch;
             throw new TypeError('Failed to fetch');
         }}"
    ));
}
