//! `origin_limit_usage`.

use super::*;

#[test]
fn returns_usage_of_caller_without_charging() {
    for store in Store::create_all() {
        let nginx = store
            .build_config(
                "origin_limit_zone $http_x_key zone=z:1m quota=$arg_plan default=3 window=1h tier=origin @STORE@;
                 origin_limit_zone $http_x_key zone=slots:1m concurrency=2;",
                "origin_limit zone=z;
                 location / { empty_gif; }
                 location /both { origin_limit_usage zone=slots zone=z; location /both/inner { empty_gif; } }
                 location /private { deny all; origin_limit_usage zone=z; }",
            )
            .start();
        let send_with_key =
            |target: &str, key| nginx.send(&Request::get(target).header("X-Key", key));
        assert_eq!(
            [(); 4].map(|()| send_with_key("/", "a").status),
            [200, 200, 200, 429]
        );
        let response = send_with_key("/both", "a");
        assert_eq!(response.header("Cache-Control"), Some("no-store"));
        let mut exhausted_usage = response.json();
        assert!((3590..=3600).contains(&exhausted_usage["z"]["reset"].take().as_u64().unwrap()));
        assert_eq!(
            exhausted_usage,
            json!({
                "slots": {"limit": 2, "used": 0, "remaining": 2, "reset": 0},
                "z": {"limit": 3, "used": 3, "remaining": 0, "reset": null},
            })
        );
        for _ in 0..5 {
            let expected_usage = json!({"z": {"limit": 7, "used": 0, "remaining": 7, "reset": 0}});
            assert_eq!(send_with_key("/usage?plan=7", "b").json(), expected_usage);
        }
        assert_eq!(
            send_with_key("/usage?plan=unlimited", "a").json(),
            json!({"z": null})
        );
        assert_eq!(nginx.get("/usage").json(), json!({"z": null}));
        assert_eq!(send_with_key("/private", "b").status, 403);
        assert_eq!(send_with_key("/both/inner", "a").status, 429);
        let duplicate_key_request = Request::get("/usage")
            .header("X-Key", "a")
            .header("X-Key", "b");
        assert_eq!(nginx.send(&duplicate_key_request).status, 400);
        assert_eq!(nginx.send(&Request::post("/usage", "")).status, 405);
    }
}

#[test]
fn rejects_invalid_zone_parameter() {
    for (parameters, expected_message) in [
        ("zone=nobody", "unknown zone"),
        ("z", "zone=NAME"),
        ("zone=z zone=z", "duplicate"),
    ] {
        let zone = "origin_limit_zone $arg_key zone=z:1m quota=1r/s;";
        let check = Store::Memory
            .build_config(
                zone,
                &format!("location /a {{ origin_limit_usage {parameters}; }}"),
            )
            .check();
        assert!(
            !check.ok && check.output.contains(expected_message),
            "{}",
            check.output
        );
    }
}
