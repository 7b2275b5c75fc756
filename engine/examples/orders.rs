//! Ships orders through flaky payments, a poison order and a killed process, and loses none.
//!
//! `cargo run --release --example orders`

use std::{
    env,
    error::Error,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use walq::{Backoff, Message, QueueConfig, Select, Store, Worker};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ORDERS: u32 = 20;
const POISON: u32 = 13;
/// Tells the child process to be the worker, and of which store.
const WORKER_STORE: &str = "ORDERS_WORKER_STORE";

fn main() -> Result<()> {
    if let Some(dir) = env::var_os(WORKER_STORE) {
        return ship(&Store::open(dir)?, Some(POISON));
    }
    let dir = tempfile::tempdir()?;
    println!("1. Taking {ORDERS} orders into {}", dir.path().display());
    take_orders(dir.path())?;

    println!("2. Starting a worker process");
    kill_a_worker_midway(dir.path())?;

    let store = Store::open(dir.path())?;
    let (orders, cut_short) = (store.queue("orders")?, store.recovery().ended_leases);
    let shipped = orders.stats().totals.acked;
    println!("3. Recovered: {shipped} shipped, {cut_short} cut short by the kill. Carrying on");
    ship(&store, Some(POISON))?;

    println!("4. Only dead letters are left");
    for letter in orders.dead_letters(Select::all()) {
        let letter = letter?;
        let (key, error) = (letter.key().unwrap_or("?"), letter.error.as_deref().unwrap_or("?"));
        println!("   {key}: {} after {} attempts: {error}", letter.reason, letter.attempts);
    }

    println!("5. The address is fixed. Replayed {}", orders.replay_dead(Select::all())?);
    ship(&store, None)?;
    account(&store)
}

fn take_orders(dir: &Path) -> Result<()> {
    let backoff = Backoff::exponential(Duration::from_millis(100), Duration::from_secs(10));
    let config = QueueConfig::new().max_attempts(4).backoff(backoff);
    let orders = Store::open(dir)?.declare("orders", config)?;
    let order = |number| Message::new(format!("{number}")).key(format!("order-{number}"));
    orders.enqueue_batch((1..=ORDERS).map(order))?;
    Ok(())
}

/// The whole of the worker: an error is retried, and `Ok` hands the order on to `shipped`.
fn ship(store: &Store, bad_address: Option<u32>) -> Result<()> {
    let (orders, shipped) = (store.queue("orders")?, store.queue("shipped")?);
    Worker::new(&orders).until_empty().run(|job| {
        let (number, attempt): (u32, _) = (str::from_utf8(job.body())?.parse()?, job.attempt());
        let trouble = if Some(number) == bad_address {
            Some("no such address")
        } else {
            (number % 7 == 0 && attempt == 1).then_some("the payment service timed out")
        };
        if let Some(trouble) = trouble {
            let age = store.now().duration_since(job.enqueued_at())?.as_secs_f32();
            println!("   order-{number}, attempt {attempt} at {age:.2} s: {trouble}");
            return Err(trouble.into());
        }
        if number == ORDERS / 2 && !job.redelivered() {
            println!("   order-{number} is being packed");
            thread::sleep(Duration::from_secs(10));
        }
        job.enqueue_on_ack(&shipped, job.body());
        Ok(())
    })?;
    Ok(())
}

fn kill_a_worker_midway(dir: &Path) -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    let mut worker = command.env(WORKER_STORE, dir).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(worker.stdout.take().ok_or("the worker has no output")?);
    for line in output.lines() {
        let line = line?;
        println!("{line}");
        if line.ends_with("being packed") {
            break;
        }
    }
    worker.kill()?;
    println!("   the worker is killed: {}", worker.wait()?);
    Ok(())
}

fn account(store: &Store) -> Result<()> {
    let mut shipped = Vec::new();
    for message in store.queue("shipped")?.list(Select::all()) {
        shipped.push(str::from_utf8(&message?.body)?.parse::<u32>()?);
    }
    shipped.sort_unstable();
    let stats = store.queue("orders")?.stats();
    let (taken, attempts) = (stats.totals.enqueued, stats.totals.leased);
    let waiting = stats.ready + stats.delayed + stats.leased;
    println!(
        "\n{taken} orders taken, {} shipped in {attempts} attempts, {waiting} waiting, {} dead.",
        shipped.len(),
        stats.dead
    );
    if !shipped.iter().copied().eq(1..=ORDERS) {
        return Err(format!("the books do not balance: shipped {shipped:?}").into());
    }
    println!("Every order was shipped exactly once.");
    Ok(())
}
