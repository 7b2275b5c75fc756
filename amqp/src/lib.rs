//! An AMQP 0-9-1 front and a RabbitMQ forwarder for a walq store.
