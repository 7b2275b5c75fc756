//! A webhook sender on tokio, against a flaky local HTTP server.
//!
//! `cargo run --release --example webhooks` sends 40 events and ends. Given a directory, it keeps
//! its store there and sends until Ctrl-C, so that the `walq` command can be tried on a live store:
//!
//! ```text
//! cargo run --release --example webhooks -- hooks
//! walq -s hooks dead list webhooks
//! ```

use std::{env, error::Error, path::PathBuf, thread, time::Duration};

use hyper::{Request, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde::{Deserialize, Serialize};
use walq::{Backoff, Failure, Message, Queue, QueueConfig, Select, Store, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const EVENTS: u64 = 40;

#[derive(Serialize, Deserialize)]
struct Webhook {
    path: String,
    payload: String,
}

/// The sender. All that follows it is scenery.
async fn send_webhooks(worker: Worker, server: String) -> walq::Result<()> {
    let client = Client::builder(TokioExecutor::new()).build_http::<String>();
    let worker = worker.name("sender").concurrency(16).timeout(Duration::from_secs(10));
    let sending = worker.run_async(move |job| {
        let (client, server) = (client.clone(), server.clone());
        async move {
            let Webhook { path, payload } = job.json()?;
            let request = Request::post(format!("{server}{path}"))
                .header("idempotency-key", job.id().get())
                .body(payload)
                .map_err(Failure::reject)?;
            match client.request(request).await?.status() {
                status if status.is_success() => Ok(()),
                StatusCode::TOO_MANY_REQUESTS => Err(Failure::later(Duration::from_millis(100))),
                status if status.is_client_error() => {
                    Err(Failure::reject(format!("HTTP {status}")))
                }
                status => Err(format!("HTTP {status}").into()),
            }
        }
    });
    sending.await
}

#[tokio::main]
async fn main() -> Result<()> {
    let (kept, scratch) = (env::args_os().nth(1).map(PathBuf::from), tempfile::tempdir()?);
    let store = Store::open(kept.as_deref().unwrap_or(scratch.path()))?;
    let _admin = walq_admin::serve(&store)?;
    let backoff = Backoff::exponential(Duration::from_millis(50), Duration::from_secs(60));
    let hooks = store.declare("webhooks", QueueConfig::new().max_attempts(4).backoff(backoff))?;
    let (worker, server) = (Worker::new(&hooks), start_flaky_server()?);

    if kept.is_some() {
        println!("Sending from {} until Ctrl-C", store.path().display());
        let stopper = worker.stopper();
        let producing = async {
            let result = tokio::select! {
                result = produce_for_ever(&hooks) => result,
                result = tokio::signal::ctrl_c() => result.map_err(Into::into),
            };
            stopper.stop();
            result
        };
        tokio::try_join!(producing, async { Ok(send_webhooks(worker, server).await?) })?;
        return report(&hooks);
    }
    for number in 1..=EVENTS {
        hooks.enqueue_async(event(number)?).await?;
    }
    send_webhooks(worker.until_empty(), server).await?;
    report(&hooks)?;
    let stats = hooks.stats();
    assert_eq!((stats.totals.acked, stats.dead), (EVENTS - 4, 4));
    Ok(())
}

async fn produce_for_ever(hooks: &Queue) -> Result<()> {
    // Keys must not repeat those of an earlier run on this directory.
    let mut number = hooks.stats().totals.enqueued;
    loop {
        number += 1;
        hooks.enqueue_async(event(number)?).await?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn event(number: u64) -> walq::Result<Message> {
    let path = match number % 20 {
        7 => "/down",
        13 => "/gone",
        _ => "/hook",
    };
    let webhook = Webhook { path: path.to_owned(), payload: format!("order {number} shipped") };
    Ok(Message::json(&webhook)?.key(format!("event-{number}")))
}

fn report(hooks: &Queue) -> Result<()> {
    let stats = hooks.stats();
    let (delivered, requests) = (stats.totals.acked, stats.totals.leased);
    println!("{delivered} delivered in {requests} requests, {} dead", stats.dead);
    for letter in hooks.dead_letters(Select::all().limit(10)) {
        let letter = letter?;
        let (key, error) = (letter.key().unwrap_or("?"), letter.error.as_deref().unwrap_or("?"));
        println!("  {key}: {} on attempt {}: {error}", letter.reason, letter.attempts);
    }
    Ok(())
}

/// `/gone` and `/down` never work. `/hook` turns away two payloads in five, the first time.
fn start_flaky_server() -> Result<String> {
    let server = tiny_http::Server::http("127.0.0.1:0")?;
    let url = format!("http://{}", server.server_addr());
    thread::spawn(move || {
        let mut turned_away = std::collections::HashSet::new();
        for (count, mut request) in server.incoming_requests().enumerate() {
            let payload = std::io::read_to_string(request.as_reader()).unwrap_or_default();
            let status = match request.url() {
                "/gone" => 410,
                "/down" => 503,
                _ if turned_away.remove(&payload) || count % 5 > 1 => 200,
                _ => {
                    turned_away.insert(payload);
                    [500, 429][count % 5]
                }
            };
            // A client that has hung up will try again.
            drop(request.respond(tiny_http::Response::empty(status)));
        }
    });
    Ok(url)
}
