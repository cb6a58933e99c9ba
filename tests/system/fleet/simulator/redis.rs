//! Runs the real scripts in a real Redis, with a virtual clock for `TIME` and expiry.

use std::collections::HashMap;
use std::ops::Range;

use origin_limit::fleet::Call;
use origin_limit::limiter::Millis;
use testbed::redis::Redis;

/// Prepended to each script. The last three arguments are the reply to `INFO`, the virtual time and
/// whether `TIME` is denied. A stored string starts with its virtual expiry time.
const CLOCK_SHIM: &str = "
    local real, clock, is_time_denied = redis, tonumber(ARGV[#ARGV - 1]), ARGV[#ARGV] == '1'
    local info, ARGV = ARGV[#ARGV - 2], { unpack(ARGV, 1, #ARGV - 3) }
    local function unwrap_value(value)
        return value and struct.unpack('<d', value) >= clock and string.sub(value, 9)
    end
    local function intercept(command, ...)
        local key, value, option, ttl, condition = ...
        if command == 'TIME' then
            return is_time_denied and { err = 'NOPERM' } or { math.floor(clock / 1000), clock % 1000 * 1000 }
        elseif command == 'INFO' then
            return info
        elseif command == 'GET' then
            return unwrap_value(real.call('GET', key))
        elseif command == 'MGET' then
            local values = real.call('MGET', ...)
            for index = 1, #values do values[index] = unwrap_value(values[index]) end
            return values
        elseif command == 'SET' and option == 'KEEPTTL' then
            return real.call('SET', key, real.call('GETRANGE', key, 0, 7) .. value)
        elseif command == 'SET' then
            return not condition and real.call('SET', key, struct.pack('<d', clock + ttl) .. value)
        end
        return real.call(command, ...)
    end
    local redis = { call = intercept, pcall = intercept }
";

pub struct VirtualRedis {
    pub is_time_denied: bool,
    /// The fields `run_id` and `evicted_keys` of `INFO`.
    pub server_id: u32,
    pub evicted_key_count: u64,
    connection: redis::Connection,
    shimmed_hashes: HashMap<&'static str, String>,
}

/// Every key's name and serialized value.
pub struct Snapshot(Vec<(Vec<u8>, Vec<u8>)>);

impl VirtualRedis {
    /// Flushes `redis`.
    pub fn new(redis: &Redis) -> Self {
        redis.run_command("FLUSHALL");
        Self {
            is_time_denied: false,
            server_id: 0,
            evicted_key_count: 0,
            connection: redis.connect(),
            shimmed_hashes: HashMap::new(),
        }
    }

    /// Runs `command`, whose arguments are separated by spaces.
    pub fn query<T: redis::FromRedisValue>(&mut self, command: &str) -> T {
        let arguments = Vec::from_iter(command.split(' '));
        redis::Cmd::new()
            .arg(arguments)
            .query(&mut self.connection)
            .unwrap()
    }

    /// Returns a string's value, whether or not its virtual expiry time has passed.
    pub fn get_value(&mut self, name: &str) -> Option<Vec<u8>> {
        let value: Option<Vec<u8>> = self.query(&format!("GET {name}"));
        value.map(|value| value[8..].to_vec())
    }

    pub fn flush_all(&mut self) {
        self.query::<()>("FLUSHALL");
    }

    pub fn take_snapshot(&mut self) -> Snapshot {
        let names: Vec<Vec<u8>> = self.query("KEYS *");
        let dump_key = |name: Vec<u8>| {
            let value = redis::cmd("DUMP").arg(&name).query(&mut self.connection);
            (name, value.unwrap())
        };
        Snapshot(names.into_iter().map(dump_key).collect())
    }

    pub fn roll_back(&mut self, snapshot: &Snapshot) {
        self.flush_all();
        for (name, value) in &snapshot.0 {
            let mut restore = redis::cmd("RESTORE");
            restore.arg(name).arg(0).arg(value);
            restore.exec(&mut self.connection).unwrap();
        }
    }

    /// Runs each range of operations as one script at `time`, and returns the replies in order.
    pub fn execute<'c>(
        &mut self,
        commands: impl Iterator<Item = (&'c Call, Range<usize>)>,
        time: Millis,
    ) -> Vec<Vec<u8>> {
        let mut pipeline = redis::pipe();
        let info = format!(
            "run_id:{:08x}\nevicted_keys:{}",
            self.server_id, self.evicted_key_count
        );
        for (call, ops) in commands {
            let hash = self
                .shimmed_hashes
                .entry(call.script.hash())
                .or_insert_with(|| {
                    let mut load = redis::cmd("SCRIPT");
                    load.arg("LOAD")
                        .arg([CLOCK_SHIM, call.script.text()].concat());
                    load.query(&mut self.connection).unwrap()
                });
            let mut command = redis::cmd("EVALSHA");
            call.append_arguments(ops, command.arg(&*hash));
            command
                .arg(&info)
                .arg(time)
                .arg(u8::from(self.is_time_denied));
            pipeline.add_command(command);
        }
        match pipeline.is_empty() {
            true => Vec::new(),
            false => pipeline.query(&mut self.connection).unwrap(),
        }
    }
}
