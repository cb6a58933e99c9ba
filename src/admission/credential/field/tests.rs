use std::io::Read;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::json;

use super::*;
use crate::admission::credential::parameter::find_argument;

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";
const MULTIPART: &str = "multipart/form-data; boundary=B";

struct TestRequest<'a> {
    path: &'a str,
    headers: Vec<(&'a str, &'a str)>,
    query: &'a str,
    body: &'a [u8],
}

impl<'a> TestRequest<'a> {
    fn new(path: &'a str, content_type: &'a str, body: &'a [u8]) -> Self {
        Self {
            path,
            headers: vec![("Content-Type", content_type)],
            query: "",
            body,
        }
    }

    /// Returns the key, `absent`, `conflict` or `unparsable`. The body is read in two parts.
    fn describe_split(&self, split_index: usize) -> String {
        let field = Field {
            path: self.path,
            normalization: Normalization::URL_ENCODED,
        };
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let argument = find_argument(self.query.as_bytes(), self.path.as_bytes());
        let (head, tail) = self.body.split_at(split_index);
        let value = BodyFormat::from_headers(headers)
            .and_then(|format| field.read_value(&format, || head.chain(tail), argument));
        match value {
            Ok(FieldValue::Unique(key)) => String::from_utf8(key).unwrap(),
            Ok(FieldValue::Absent) => "absent".into(),
            Ok(FieldValue::Conflicting) => "conflict".into(),
            Err(UnparsableBody) => "unparsable".into(),
        }
    }

    #[track_caller]
    fn assert_on_every_split(&self, expected: &str) {
        for split_index in 0..=self.body.len() {
            let (headers, body) = (&self.headers, self.body.escape_ascii());
            assert_eq!(
                self.describe_split(split_index),
                expected,
                "{headers:?} {body} at {split_index}"
            );
        }
    }
}

#[track_caller]
fn assert_cases(path: &str, content_type: &str, cases: &[(impl AsRef<[u8]>, &str)]) {
    for (body, expected) in cases {
        TestRequest::new(path, content_type, body.as_ref()).assert_on_every_split(expected);
    }
}

/// Each part is the text after `Content-Disposition: form-data; `.
fn format_multipart(parts: &[impl AsRef<str>]) -> String {
    let format_part = |part: &str| format!("--B\r\nContent-Disposition: form-data; {part}\r\n");
    String::from_iter(parts.iter().map(|part| format_part(part.as_ref()))) + "--B--\r\n"
}

#[test]
fn reads_url_encoded_form() {
    assert_cases(
        "email",
        FORM,
        &[
            ("", "absent"),
            ("a=1&emails=x&my_email=y", "absent"),
            ("password={x&email=dana", "dana"),
            ("EM%41IL=%64ana&email=dana", "dana"),
            ("+email[]=dana", "dana"),
            ("a=1&[email]=dana", "dana"),
            ("email%00x=dana%00y", "dana"),
            ("email=dana;x=1", "dana"),
            ("\u{FEFF}email=dana", "dana"),
            ("email=a+b%20c%2Bd", "a+b+c+d"),
            ("email=x&Email=dana", "conflict"),
            ("email&email=dana", "conflict"),
            ("email=x&a=1;email=dana", "conflict"),
            ("email=%u0064ana", "unparsable"),
            ("email=x&%u0065mail=dana", "unparsable"),
            ("email=da%FFna", "unparsable"),
            ("_charset_=ibm037&email=x", "unparsable"),
            ("_charset_=windows-1252&email=jos%E9", "josé"),
            (r#"/*&email=x&*/{"email":"dana"}"#, "unparsable"),
        ],
    );
    assert_cases(
        "user.name",
        FORM,
        &[
            ("user%5Bname%5D=dana&user.name=dana&name=x", "dana"),
            ("user[name][]=dana&user[names]=x", "dana"),
            ("user[name]=x&user.name=dana", "conflict"),
        ],
    );
}

#[test]
fn reads_json_under_any_content_type() {
    for content_type in [JSON, FORM, "text/plain", ""] {
        assert_cases(
            "user.name",
            content_type,
            &[
                (
                    r#"{"name":"x","a":{"user":{"name":"y"}},"user":7}"#,
                    "absent",
                ),
                (r#" {"a":["}\"",{}],"user":{"name":"dana"}} "#, "dana"),
                ("\u{FEFF}{\"USER\":{\"n\\u0061me\":\"\\u0064ana\"}}", "dana"),
                (
                    r#"{"uſer":{"name\u0000x":["dana"]},"user.name":"dana"}"#,
                    "dana",
                ),
                (
                    r#"[{"user":{"name":7}},{"user":{"name":"7","name":0.7e1}}]"#,
                    "7",
                ),
                (r#"{"user":{"name":"x","Name":"dana"}}"#, "conflict"),
                (
                    r#"{"user":{"name":"x"},"user":{"name":"dana"}}"#,
                    "conflict",
                ),
                (r#"{"user":{"name":null,"name":"dana"}}"#, "conflict"),
                (r#"{"user":{"name":["x","dana"]}}"#, "conflict"),
                (r#"{"user":{"name":{"$eq":"dana"}}}"#, "unparsable"),
                (
                    r#"{"user":{"name":"x"}}{"user":{"name":"dana"}}"#,
                    "unparsable",
                ),
                (r#"{"user":{"name":"x"},}"#, "unparsable"),
                (r#"{"user":{"name":"x"}"#, "unparsable"),
                (r#"{"user":{"name":"da\ud800na"}}"#, "unparsable"),
                (
                    r#"{"user":{"name":"x"},"a":"&user[name]=dana&"}"#,
                    "unparsable",
                ),
                (
                    r#"{"user":{"name":"dana"},"next":"/?a=1&user[name]=dana&b=2"}"#,
                    "dana",
                ),
            ],
        );
    }
    let utf16 = |bom: &str| {
        Vec::from_iter(
            format!(r#"{bom}{{"a":"dana"}}"#)
                .encode_utf16()
                .flat_map(u16::to_le_bytes),
        )
    };
    assert_cases(
        "a",
        JSON,
        &[(utf16(""), "unparsable"), (utf16("\u{FEFF}"), "unparsable")],
    );
}

#[test]
fn reads_multipart_form() {
    let email = "name=\"email\"\r\n\r\ndana";
    let with_email = |part: &str| format_multipart(&[part, email]);
    assert_cases(
        "email",
        MULTIPART,
        &[
            (
                format_multipart(&["name=\"a\"\r\n\r\nname=\"email\""]),
                "absent",
            ),
            (
                with_email(
                    "name=\"a\"; filename=\"b\"\r\nContent-Type: image/png\r\n\r\n\r\n--\r\n-B",
                ),
                "dana",
            ),
            (
                with_email("NAME=Email\r\nContent-Type: text/plain; charset=UTF-8\r\n\r\ndana"),
                "dana",
            ),
            (with_email("name=\"email\"\r\n\r\nx"), "conflict"),
            (
                with_email("filename=\"a\"; name=\"email\"\r\n\r\nx"),
                "conflict",
            ),
            (
                with_email("name=\"a\"; name=\"email\"\r\n\r\nx"),
                "unparsable",
            ),
            (
                with_email("name=\"a\"; filename=\"; name=email\"\r\n\r\nx"),
                "unparsable",
            ),
            (with_email("name*=UTF-8''email\r\n\r\nx"), "unparsable"),
            (with_email("name='email'\r\n\r\nx"), "unparsable"),
            (with_email("name=\"em\\ail\"\r\n\r\nx"), "unparsable"),
            (
                with_email("name=\"=?utf-8?q?email?=\"\r\n\r\nx"),
                "unparsable",
            ),
            (
                with_email("name=\"a\";\r\n name=\"email\"\r\n\r\nx"),
                "unparsable",
            ),
            (with_email("name=\"a\"\n\nx"), "unparsable"),
            (
                with_email("name=\"a\"\r\nContent-Disposition: form-data; name=email\r\n\r\nx"),
                "unparsable",
            ),
            (
                with_email(
                    "name=\"a\"\r\n\r\n\n--B\r\nContent-Disposition: form-data; name=b\r\n\r\nx",
                ),
                "unparsable",
            ),
            (with_email("name=\"a\"\r\n\r\n&email=x&"), "unparsable"),
            (with_email("name=\"_charset_\"\r\n\r\nutf-16"), "unparsable"),
            (
                format_multipart(&[
                    "name=email\r\nContent-Transfer-Encoding: base64\r\n\r\nZGFuYQ==",
                ]),
                "unparsable",
            ),
            (
                format_multipart(&[
                    "name=email\r\nContent-Type: text/plain; charset=utf-7\r\n\r\n+AGQ-ana",
                ]),
                "unparsable",
            ),
            (
                format!("{{\"email\":\"x\"}}\r\n{}", format_multipart(&[email])),
                "unparsable",
            ),
            (format_multipart(&[email]).repeat(2), "unparsable"),
            (
                format_multipart(&[email]).replace("--B--\r\n", ""),
                "unparsable",
            ),
        ],
    );
}

#[test]
fn accepts_only_unambiguous_headers() {
    let multipart = format_multipart(&["name=email\r\n\r\ndana"]);
    for (content_type, body, expected) in [
        (
            "Multipart/Form-Data;charset=\"utf-8\"; BOUNDARY=\"B\";",
            &*multipart,
            "dana",
        ),
        (
            "multipart/form-data; boundary=A; boundary=B",
            &multipart,
            "unparsable",
        ),
        (
            "multipart/form-data; x=\"boundary=A\"; boundary=B",
            &multipart,
            "unparsable",
        ),
        (
            "multipart/form-data; boundary=B,A",
            &multipart,
            "unparsable",
        ),
        ("multipart/form-data", &multipart, "unparsable"),
        ("multipart/mixed; boundary=B", &multipart, "unparsable"),
        (FORM, &multipart, "unparsable"),
        (MULTIPART, "email=dana", "unparsable"),
        (JSON, "email=dana", "dana"),
        (
            "text/plain; charset=ISO-8859-1",
            "email=jos%E9&email=jos%C3%A9",
            "josé",
        ),
        ("text/plain; charset=ibm037", "email=x", "unparsable"),
        ("text/plain; charset = utf-7", "email=x", "unparsable"),
        (
            "text/plain, multipart/form-data; boundary=B",
            "email=x",
            "unparsable",
        ),
    ] {
        assert_cases("email", content_type, &[(body, expected)]);
    }
    for (header, expected) in [
        (("content-type", FORM), "dana"),
        (("content-type", MULTIPART), "unparsable"),
        (("Content-Encoding", "Identity"), "dana"),
        (("Content-Encoding", "deflate"), "unparsable"),
    ] {
        let mut request = TestRequest::new("email", FORM, b"email=dana");
        request.headers.push(header);
        request.assert_on_every_split(expected);
    }
}

#[test]
fn merges_query_argument() {
    for (query, body, expected) in [
        ("email=dana", "", "dana"),
        ("EMAIL=%64ana", r#"{"email":"dana"}"#, "dana"),
        ("email=dana", "email=x", "conflict"),
        ("email=x&email=dana", "a=1", "conflict"),
        ("email=x", "<email>dana</email>", "unparsable"),
    ] {
        let request = TestRequest::new("email", FORM, body.as_bytes());
        TestRequest { query, ..request }.assert_on_every_split(expected);
    }
}

#[test]
fn skips_large_values_and_rejects_large_keys() {
    let padding = "x".repeat(100_000);
    let nested = "[".repeat(50_000) + &"]".repeat(50_000);
    let spaces = "+".repeat(100_000);
    for (content_type, body, expected) in [
        (
            FORM,
            format!("a={padding}&{padding}=1&e{padding}&email=dana"),
            "dana",
        ),
        (FORM, format!("email=dana{spaces}"), "unparsable"),
        (FORM, format!("email=x&{spaces}email=dana"), "unparsable"),
        (FORM, format!("email=x&email[{padding}]=dana"), "unparsable"),
        (
            JSON,
            format!(r#"{{"a":"{padding}","b":{nested},"email":"dana"}}"#),
            "dana",
        ),
        (JSON, format!(r#"{{"email":"{padding}"}}"#), "unparsable"),
        (JSON, format!(r#"{{"email":{nested}}}"#), "unparsable"),
        (
            MULTIPART,
            format_multipart(&[
                format!("name=a\r\n\r\n{padding}"),
                "name=email\r\n\r\ndana".into(),
            ]),
            "dana",
        ),
        (
            MULTIPART,
            format_multipart(&[format!("name=email\r\n\r\n{padding}")]),
            "unparsable",
        ),
    ] {
        let request = TestRequest::new("email", content_type, body.as_bytes());
        assert_eq!(
            request.describe_split(body.len() / 2),
            expected,
            "{}",
            &body[..30]
        );
    }
}

/// Encodes random fields in each format, and compares the result with a search of those fields.
/// Then mutates the body: the result must not depend on the split, and a key that is read from
/// JSON must be the value that a whole-document parser finds.
#[test]
fn agrees_with_generated_fields_and_survives_mutation() {
    let mut rng = fastrand::Rng::with_seed(22);
    for _ in 0..500 {
        let fields = Vec::from_iter((0..rng.usize(1..4)).map(|_| {
            let name = ["email", "EMAIL", "emai", "email2", "é"][rng.usize(..5)];
            let characters = (0..rng.usize(..3))
                .map(|_| rng.choice(['a', 'é', '"', '\\', '%', '\r', '\n', '-', '😀']));
            (name, String::from_iter(characters.flatten()))
        }));
        let matches = fields
            .iter()
            .filter(|(name, _)| name.eq_ignore_ascii_case("email"));
        let mut values = Vec::from_iter(matches.map(|(_, value)| value.as_str()));
        values.dedup();
        let expected = match values[..] {
            [] => "absent",
            [value] => value,
            _ => "conflict",
        };
        let format_fields = |format: fn(&str, &str) -> String| {
            Vec::from_iter(fields.iter().map(|(name, value)| format(name, value)))
        };
        let form = format_fields(|name, value| {
            format!(
                "a&{name}={}",
                percent_encode(value.as_bytes(), NON_ALPHANUMERIC)
            )
        });
        let members = format_fields(|name, value| format!("{}:{}", json!(name), json!(value)));
        let parts = format_fields(|name, value| format!("name=\"{name}\"\r\n\r\n{value}"));
        for (content_type, body) in [
            (FORM, form.join("&")),
            (JSON, format!("{{{}}}", members.join(","))),
            (MULTIPART, format_multipart(&parts)),
        ] {
            let mut body = body.into_bytes();
            let describe = |body: &[u8], index| {
                TestRequest::new("email", content_type, body).describe_split(index)
            };
            assert_eq!(
                describe(&body, rng.usize(..=body.len())),
                expected,
                "{}",
                body.escape_ascii()
            );

            for _ in 0..rng.usize(1..4) {
                let index = rng.usize(..body.len());
                let replacement =
                    rng.choose_multiple(b"\0\xFF\r\n\"\\{}[]%&;=-B".iter().copied(), 2);
                body.splice(
                    index..=index,
                    replacement[..rng.usize(..=2)].iter().copied(),
                );
            }
            let result = describe(&body, 0);
            assert_eq!(
                describe(&body, rng.usize(..=body.len())),
                result,
                "{}",
                body.escape_ascii()
            );
            if let Ok(document) = serde_json::from_slice::<serde_json::Value>(&body)
                && let Some(value) = document["email"].as_str()
            {
                assert!(
                    [value, "conflict", "unparsable"].contains(&&*result),
                    "{document}"
                );
            }
        }
    }
}
