//! Small enums that have one spelling in the API, the command line and the docs.

macro_rules! words {
    ($(#[$meta:meta])* $name:ident, $what:literal { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, bincode::Encode, bincode::Decode)]
        $(#[$meta])*
        pub enum $name {
            $($(#[$doc])* $variant,)+
        }

        impl $name {
            /// Every value.
            pub const ALL: [Self; [$($word),+].len()] = [$(Self::$variant),+];

            /// The word that the command line and the docs use.
            pub const fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = crate::Error;

            fn from_str(text: &str) -> crate::Result<Self> {
                Self::ALL.into_iter().find(|value| value.as_str() == text).ok_or_else(|| {
                    let known = [$($word),+].join(", ");
                    crate::Error::invalid(format!("{text:?} is not {}: use one of {known}", $what))
                })
            }
        }
    };
}

words!(
    /// Where a message stands. It is always in exactly one state.
    #[derive(Default)]
    State, "a state" {
        /// Waiting for its due time, or for its backoff to end.
        Delayed = "delayed",
        /// Waiting for a consumer.
        #[default]
        Ready = "ready",
        /// Waiting behind another message of its group.
        Held = "held",
        /// With a consumer.
        Leased = "leased",
        /// In the dead-letter box.
        Dead = "dead",
    }
);

words!(
    /// Why a message died.
    Reason, "a reason" {
        /// Its last allowed attempt failed.
        MaxAttempts = "max_attempts",
        /// A consumer rejected it.
        Rejected = "rejected",
        /// It was still waiting when its TTL ran out.
        TtlExpired = "ttl_expired",
        /// Its queue was at its bound.
        Overflow = "overflow",
        /// A consumer could not decode its body.
        Undecodable = "undecodable",
        /// Its stored bytes fail their checksum.
        Corrupt = "corrupt",
    }
);

words!(
    /// What a queue at its bound does with one more message.
    #[derive(Default)]
    Overflow, "an overflow policy" {
        /// Fails the call with [`Error::QueueFull`](crate::Error::QueueFull).
        #[default]
        Refuse = "refuse",
        /// Takes it, and the oldest waiting message dies as `overflow`.
        DropOldest = "drop-oldest",
        /// Stores it as a dead letter with reason `overflow`, and says so in
        /// [`Enqueued::overflowed`](crate::Enqueued::overflowed).
        DropNew = "drop-new",
    }
);

words!(
    /// How an exchange matches a routing key against its bindings.
    ExchangeKind, "a kind of exchange" {
        /// The binding's key must equal the routing key.
        Direct = "direct",
        /// Every binding matches.
        Fanout = "fanout",
        /// Keys are words joined by dots. In a binding, `*` stands for one word and `#` for any
        /// number of them.
        Topic = "topic",
    }
);
