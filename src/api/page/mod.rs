//! The status page: a single HTML document with no external resources.

/// Concatenated into one scope. At load time, a script may use only definitions from earlier ones.
const SCRIPTS: [&str; 15] = [
    include_str!("dom.js"),
    include_str!("format.js"),
    include_str!("api.js"),
    include_str!("history.js"),
    include_str!("plot.js"),
    include_str!("cards.js"),
    include_str!("problems.js"),
    include_str!("key_state.js"),
    include_str!("actions.js"),
    include_str!("rows.js"),
    include_str!("lists.js"),
    include_str!("csv.js"),
    include_str!("customers.js"),
    include_str!("form.js"),
    include_str!("main.js"),
];

/// Renders the page. Under [`build_content_security_policy`], only scripts and styles with `nonce` are executed.
pub fn render_page(nonce: &str) -> String {
    include_str!("index.html")
        .replace("@NONCE@", nonce)
        .replace("/* style.css */", include_str!("style.css"))
        .replace("/* scripts */", &SCRIPTS.concat())
}

pub fn build_content_security_policy(nonce: &str) -> String {
    format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
}
