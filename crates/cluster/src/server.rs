//! The store on a Valkey or Redis server. Each operation is one script, which the server runs
//! atomically (<https://valkey.io/topics/eval-intro/>).
//!
//! There is one connection, always to the place that the URL names. While it is down, operations
//! fail at once, and none is ever sent twice.

mod dial;
mod pipeline;

use std::sync::LazyLock;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use redis::{Cmd, FromRedisValue, Script, ToRedisArgs, cmd};
use tearless_host::Backoff;
use tearless_service::{
    Added, Exchanged, MAX_MEMBERS, MAX_RECORD_LEN, Store, StoreFailure, StoreName,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::url::StoreUrl;
pub use dial::{Dialler, Range};
use pipeline::{Pipeline, UNKNOWN_SCRIPT, silent};

static EXCHANGE: LazyLock<Lua> = LazyLock::new(|| Lua::new(include_str!("server/exchange.lua")));
static ADD: LazyLock<Lua> = LazyLock::new(|| Lua::new(include_str!("server/add.lua")));

/// An incarnation is a SHA-1 hash in hexadecimal.
const INCARNATION_LEN: usize = 40;
const STRANGE: &str = "its reply is not what our script returns";
/// An open connection ends within this time once the machine's range no longer includes it. No
/// command is sent meanwhile.
const RANGE_INTERVAL: Duration = Duration::from_secs(1);

/// The limits of time, which depend on the way to the store.
struct Timing {
    connect: Duration,
    reply: Duration,
    /// The longest pause between attempts. A connection that lasts this long starts the pauses anew.
    pause: Duration,
}

const DIRECT: Timing = Timing {
    connect: Duration::from_secs(10),
    reply: Duration::from_secs(5),
    pause: Duration::from_secs(2),
};
/// The long pause keeps a hostile store from making us build circuits at will.
const BY_ONION: Timing = Timing {
    connect: Duration::from_secs(120),
    reply: Duration::from_secs(20),
    pause: Duration::from_secs(30),
};

/// A Valkey or Redis server. It is connected to only while [`Self::run`] runs.
pub struct ServerStore {
    url: StoreUrl,
    dialler: Box<dyn Dialler>,
    state: watch::Sender<State>,
}

#[derive(Clone)]
enum State {
    /// The first attempt to connect has not ended.
    Starting,
    Up {
        pipeline: Pipeline,
        is_public: bool,
    },
    Down(String),
}

struct Lua {
    source: String,
    hash: String,
}

impl Lua {
    fn new(body: &str) -> Self {
        let source = [include_str!("server/incarnation.lua"), body].concat();
        Self { hash: Script::new(&source).get_hash().to_owned(), source }
    }
}

impl ServerStore {
    /// The server at `url`.
    pub fn new(url: StoreUrl, dialler: impl Dialler + 'static) -> Self {
        Self { url, dialler: Box::new(dialler), state: watch::Sender::new(State::Starting) }
    }

    /// Keeps a connection to the server. It never returns.
    pub async fn run(&self) {
        let longest = self.timing().pause;
        let short_pauses = || Backoff::new(longest / 16, longest);
        let mut pauses = short_pauses();
        let mut has_warned = false;
        loop {
            let mut up_since = None;
            let cause = self.use_a_connection(|is_public| {
                up_since = Some(Instant::now());
                if is_public && !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "A cluster's store is beyond the private network. TLS hides what is said, \
                         but the store and anyone on the way see which machines use it. An onion \
                         address for the store would hide that."
                    );
                }
            });
            let cause = cause.await;
            self.state.send_replace(State::Down(cause));
            if up_since.is_some_and(|since| since.elapsed() >= longest) {
                pauses = short_pauses();
            }
            pauses.wait().await;
        }
    }

    fn timing(&self) -> &'static Timing {
        if self.url.is_onion() { &BY_ONION } else { &DIRECT }
    }

    /// Returns why the connection failed or ended.
    async fn use_a_connection(&self, when_up: impl FnOnce(bool)) -> String {
        let timing = self.timing();
        let dialled = timeout(timing.connect, dial::dial(&self.url, &*self.dialler)).await;
        let (stream, is_public) = match dialled.unwrap_or_else(|_| Err(silent(timing.connect))) {
            Ok(dialled) => dialled,
            Err(cause) => return cause,
        };
        let (pipeline, work) = Pipeline::new(stream, timing.reply);
        let offer = async {
            if let Err(cause) = self.log_in(&pipeline).await {
                return cause;
            }
            self.state.send_replace(State::Up { pipeline: pipeline.clone(), is_public });
            when_up(is_public);
            loop {
                if let Err(cause) = self.dialler.range().check(is_public) {
                    return cause;
                }
                sleep(RANGE_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            cause = work => cause,
            cause = offer => cause,
        }
    }

    async fn log_in(&self, pipeline: &Pipeline) -> Result<(), String> {
        if let Some(login) = &self.url.login {
            let user = Some(&login.user[..]).filter(|user| !user.is_empty());
            let command = cmd("AUTH").arg(user).arg(&login.password[..]).get_packed_command();
            pipeline.ask(command).await.map_err(|cause| format!("logging in failed: {cause}"))?;
        }
        if let database @ 1.. = self.url.database {
            let chosen = pipeline.ask(cmd("SELECT").arg(database).get_packed_command()).await;
            chosen.map_err(|cause| format!("database {database} cannot be chosen: {cause}"))?;
        }
        Ok(())
    }

    async fn pipeline(&self) -> Result<Pipeline, String> {
        let mut states = self.state.subscribe();
        let has_tried = states.wait_for(|state| !matches!(state, State::Starting));
        let _may_time_out = timeout(self.timing().reply, has_tried).await.is_ok();
        let state = self.state.borrow().clone();
        match state {
            State::Starting => Err("it is still being connected to".into()),
            State::Down(cause) => Err(cause),
            State::Up { pipeline, is_public } => {
                self.dialler.range().check(is_public).map(|()| pipeline)
            }
        }
    }

    /// Runs `script` on the table's own key and `key`.
    async fn evaluate<T: FromRedisValue>(
        &self,
        script: &Lua,
        table: StoreName,
        key: &str,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreFailure> {
        let table = hex(table);
        let keys = ["state", key].map(|key| format!("tl:{{{table}}}:{key}"));
        let token = hex(rand::random());
        let pack = move |mut command: Cmd, script: &str| {
            command.arg(script).arg(keys.len()).arg(&keys[..]).arg(&token).arg(&arguments);
            command.get_packed_command()
        };
        let pipeline = self.pipeline().await.map_err(StoreFailure)?;
        let mut reply = pipeline.ask(pack(cmd("EVALSHA"), &script.hash)).await;
        if reply.as_ref().is_err_and(|cause| cause == UNKNOWN_SCRIPT) {
            reply = pipeline.ask(pack(cmd("EVAL"), &script.source)).await;
        }
        T::from_redis_value(reply.map_err(StoreFailure)?).map_err(|_| StoreFailure(STRANGE.into()))
    }
}

impl Store for ServerStore {
    fn exchange(
        &self,
        table: StoreName,
        member: [u8; 8],
        record: Vec<u8>,
        lifetime: Duration,
    ) -> BoxFuture<'_, Result<Exchanged, StoreFailure>> {
        async move {
            let arguments = (&member[..], record, milliseconds(lifetime), MAX_MEMBERS);
            let (incarnation, mut records): (Vec<u8>, Vec<Vec<u8>>) =
                self.evaluate(&EXCHANGE, table, "members", arguments).await?;
            records.retain(|record| record.len() <= MAX_RECORD_LEN);
            records.truncate(MAX_MEMBERS);
            Ok(Exchanged { incarnation: checked(incarnation)?, records })
        }
        .boxed()
    }

    fn add(
        &self,
        table: StoreName,
        set: StoreName,
        item: [u8; 8],
        create: Option<Duration>,
    ) -> BoxFuture<'_, Result<Added, StoreFailure>> {
        async move {
            let arguments = (&item[..], create.map_or(0, milliseconds));
            let (incarnation, added, len): (Vec<u8>, u64, u64) =
                self.evaluate(&ADD, table, &hex(set), arguments).await?;
            Ok(Added { incarnation: checked(incarnation)?, is_new: added == 1, len })
        }
        .boxed()
    }
}

fn checked(incarnation: Vec<u8>) -> Result<Vec<u8>, StoreFailure> {
    Some(incarnation).filter(|it| it.len() == INCARNATION_LEN).ok_or(StoreFailure(STRANGE.into()))
}

fn hex(name: StoreName) -> String {
    format!("{:032x}", u128::from_be_bytes(name))
}

/// At least 1, and no more than Lua's numbers hold exactly.
fn milliseconds(time: Duration) -> u64 {
    time.as_millis().clamp(1, 1 << 48) as u64
}
