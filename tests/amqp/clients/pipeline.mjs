// A retry pipeline as it would be written for RabbitMQ with amqplib: failed jobs wait in a delay
// queue, the hopeless ones are parked, and results come back on an exclusive reply queue.
// Usage: node pipeline.mjs URL PREFIX. Prints what happened as JSON.
import amqp from "amqplib";

const [url, prefix] = process.argv.slice(2);
const [jobs, work, delay, parked] = ["jobs", "work", "delay", "parked"].map((n) => `${prefix}.${n}`);
const JOBS = 300;
const ATTEMPTS = 3;

const connection = await amqp.connect(url);
const producer = await connection.createConfirmChannel();
await producer.assertExchange(jobs, "topic");
await producer.assertQueue(work, { deadLetterExchange: "", deadLetterRoutingKey: delay });
await producer.assertQueue(delay, {
  messageTtl: 50,
  deadLetterExchange: "",
  deadLetterRoutingKey: work,
});
await producer.assertQueue(parked);
await producer.bindQueue(work, jobs, "job.*");
const { queue: replyTo } = await producer.assertQueue("", { exclusive: true });

// Job n fails n % 4 times, so every fourth runs out of attempts.
const worker = await connection.createChannel();
await worker.prefetch(10);
await worker.consume(work, (message) => {
  const { headers, correlationId, replyTo } = message.properties;
  const failures = headers["x-death"]?.find((death) => death.queue === work).count ?? 0;
  const succeeds = failures === JSON.parse(message.content).n % 4;
  if (!succeeds && failures + 1 < ATTEMPTS) return worker.nack(message, false, false);
  if (!succeeds) worker.sendToQueue(parked, message.content, { persistent: true });
  const result = succeeds ? `attempt ${failures + 1}` : "parked";
  worker.sendToQueue(replyTo, Buffer.from(result), { correlationId });
  worker.ack(message);
});

const results = new Map();
const returned = [];
producer.on("return", (message) => returned.push(message.fields.routingKey));
const finished = new Promise((resolve) => {
  const collect = ({ properties, content }) => {
    results.set(properties.correlationId, content.toString());
    if (results.size === JOBS) resolve();
  };
  producer.consume(replyTo, collect, { noAck: true });
});
for (let n = 0; n < JOBS; n++) {
  const options = { persistent: true, mandatory: true, replyTo, correlationId: `${n}` };
  producer.publish(jobs, "job.new", Buffer.from(JSON.stringify({ n })), options);
}
producer.publish(jobs, "no.such.route", Buffer.from("lost"), { mandatory: true });
await producer.waitForConfirms();
await finished;
await worker.close();

const left = [];
for (const queue of [work, delay, parked]) left.push((await producer.deleteQueue(queue)).messageCount);
await producer.deleteExchange(jobs);
await connection.close();
console.log(JSON.stringify({ results: Object.fromEntries(results), returned, left }));
