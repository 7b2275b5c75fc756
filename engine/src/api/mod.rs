//! The types that callers hold. Each call checks its input, then hands a command to the runtime.

pub mod consumer;
pub mod lease;
mod manage;
pub mod options;
pub mod queue;
pub mod routing;
pub mod store;
pub mod transaction;
pub mod transition;
pub mod transitions;

/// Defines a blocking call and its `_async` twin from one body, in which `$mode` says who waits.
macro_rules! twins {
    ($(
        $(#[$doc:meta])*
        fn $name:ident / $twin:ident($(& $by_ref:ident)? $(move $by_value:ident)? $(, $arg:ident: $type:ty)*) -> $output:ty
            { |$mode:ident| $body:expr }
        dropped: $dropped:literal
    )+) => {$(
        $(#[$doc])*
        pub fn $name($(& $by_ref)? $($by_value)? $(, $arg: $type)*) -> $output {
            let $mode = $crate::bell::Mode::Blocking;
            $crate::bell::block_on($body)
        }

        #[doc = concat!("As [`", stringify!($name), "`](Self::", stringify!($name), "), on any executor.")]
        #[doc = ""]
        #[doc = concat!("If the future is dropped, ", $dropped)]
        pub async fn $twin($(& $by_ref)? $($by_value)? $(, $arg: $type)*) -> $output {
            let $mode = $crate::bell::Mode::Async;
            $body.await
        }
    )+};
}
use twins;
