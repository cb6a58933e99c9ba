//! Writes through the API, and compares the usage that it reports with the model's.

use serde_json::{Value, json};
use testbed::Request;

use super::comparison::{Mismatch, compare_values};
use super::{Driver, wait_for_match};
use crate::combinations::model::AccountId;
use crate::combinations::scenario::*;

impl Driver {
    fn call_api(&self, call: &Value) -> Result<Value, Mismatch> {
        let request =
            Request::post("/api", call.to_string()).header("Content-Type", "application/json");
        let response = self.nginx.send(&request);
        match response.status {
            200 | 202 => Ok(response.json()),
            status => Err(format!("{call} got {status} {}", response.text())),
        }
    }

    pub(super) fn write_account(
        &mut self,
        action: Action,
        id: &AccountId,
        expected: &Value,
    ) -> Result<(), Mismatch> {
        let mut call = match action {
            Action::Ban => json!({"action": "ban", "for": format!("{MANUAL_BAN_DURATION}s")}),
            Action::Unban => json!({"action": "unban"}),
            Action::Reset => json!({"action": "reset"}),
            Action::Override(None) => json!({"action": "override", "limit": null}),
            Action::Override(Some(_)) => json!({
                "action": "override", "for": format!("{OVERRIDE_DURATION}s"),
                "limit": self.model.accounts[id].get_override(self.model.now),
            }),
            Action::Credit {
                amount,
                idempotency_key,
            } => {
                json!({"action": "credit", "amount": amount, "idempotency_key": idempotency_key.to_string()})
            }
            Action::SetUsage(used) => json!({"action": "set_usage", "used": used}),
        };
        let spelling = match self.model.configuration.zones[id.0].ignores_case {
            true => id.1.to_uppercase(),
            false => id.1.clone(),
        };
        (call["zone"], call["key"]) = (format!("z{}", id.0).into(), spelling.into());
        self.trace.push(format!("    {call}"));
        let answer = self.call_api(&call)?;
        (expected.as_object().unwrap().iter()).try_for_each(|(name, value)| {
            compare_values(&format!("{name} in {answer}"), &answer[name], value)
        })
    }

    /// Waits until a lookup of `id` equals the model's account.
    pub(super) fn compare_account(&self, id: &AccountId) -> Result<(), Mismatch> {
        let (Some(account), now) = (self.model.accounts.get(id), self.model.now) else {
            return Ok(());
        };
        let is_unreachable = self.model.is_unreachable(id.0);
        let call = json!({"action": "lookup", "zone": format!("z{}", id.0), "key": id.1});
        wait_for_match(|| {
            let answer = self.call_api(&call)?;
            let describe = |name| format!("{name} of {id:?}");
            compare_values(
                &describe("the ban"),
                !answer["ban"].is_null(),
                account.is_banned(now),
            )?;
            compare_values(
                &describe("the override"),
                answer["override"]["limit"].as_u64(),
                account.get_override(now),
            )?;
            if !is_unreachable {
                compare_values(
                    &describe("the usage"),
                    answer["used"].as_u64(),
                    Some(account.used),
                )?;
                compare_values(
                    &describe("the credit"),
                    answer["credit"].as_u64().unwrap_or(0),
                    account.credit,
                )?;
            }
            Ok(())
        })
    }

    /// Compares the nonzero usages that a billing zone exports for both periods.
    pub(super) fn compare_export(&self, zone: usize) -> Result<(), Mismatch> {
        ["current", "previous"].into_iter().try_for_each(|period| {
            let accounts = self.model.accounts.iter().filter(|(id, _)| id.0 == zone);
            let mut expected = Vec::from_iter(accounts.map(|(_, account)| match period {
                "current" => account.used,
                _ => account.previously_used,
            }));
            expected.retain(|&used| used > 0);
            expected.sort();
            wait_for_match(|| {
                let mut call =
                    json!({"action": "usage", "zone": format!("z{zone}"), "period": period});
                let mut actual = Vec::new();
                loop {
                    let page = self.call_api(&call)?;
                    actual.extend(
                        page["rows"]
                            .as_array()
                            .unwrap()
                            .iter()
                            .map(|row| row["used"].as_u64().unwrap()),
                    );
                    call["cursor"] = page["next"].clone();
                    if page["next"].is_null() {
                        break;
                    }
                }
                actual.retain(|&used| used > 0);
                actual.sort();
                compare_values(
                    &format!("the {period} export of z{zone}"),
                    &actual,
                    &expected,
                )
            })
        })
    }

    pub(super) fn compare_queue_depth(&self) -> Result<(), Mismatch> {
        wait_for_match(|| {
            let state = self.nginx.get("/api?format=json").json();
            let depths = state["queues"]
                .as_array()
                .unwrap()
                .iter()
                .map(|queue| queue["depth"].as_u64().unwrap());
            compare_values(
                "the queues' depth",
                depths.sum::<u64>(),
                self.model.count_queued_requests() as u64,
            )
        })
    }
}
