//! `limits.charge`, and a final cost that Lua sets.

use testbed::project_root;

use super::*;

#[testbed::requires(lua)]
#[test]
fn records_usage_above_limit_from_log_phase() {
    let http = format!(
        r#"lua_package_path "{}/lua/?.lua;;";
        origin_limit_zone $arg_key zone=z:1m @LIMIT@ tier=origin @STORE@;
        origin_limit_zone $arg_key zone=slots:1m concurrency=1;"#,
        project_root().display()
    );
    let server = r#"
        location /charge {
            empty_gif;
            log_by_lua_block { assert(require("resty.origin_limit").charge("z", ngx.var.arg_key, 449.5)) }
        }
        location /settle {
            set $final ""; origin_limit zone=z cost=10 settle=$final; empty_gif;
            log_by_lua_block { ngx.var.final = 77 }
        }
        location /invalid {
            content_by_lua_block {
                local limits = require "resty.origin_limit"
                for _, call in ipairs { { "slots", "a", 1 }, { "z", "a", -1 }, { "z", "a" } } do
                    ngx.say(select(2, limits.charge(unpack(call, 1, 3))))
                end
            }
        }"#;
    for limit in ["quota=1000r/d", "quota=1000 period=month"] {
        for store in Store::create_all() {
            let nginx = store
                .build_config(&http, server)
                .set("LIMIT", limit)
                .start();
            assert_eq!(nginx.get("/settle?key=b").status, 200);
            wait_for_usage(&nginx, "b", 77);
            assert_eq!(collect_statuses(&nginx, "/charge?key=a", 3), [200; 3]);
            wait_for_usage(&nginx, "a", 1350);
            assert_eq!(nginx.get("/settle?key=a").status, 429);
            let errors = nginx.get("/invalid").text();
            assert!(
                errors.starts_with("slots cannot") && errors.matches("number from 0").count() == 2,
                "{errors}"
            );
        }
    }
}
