//! Builder methods for structs whose fields are public.

/// Makes a method for each field, named after it. An optional field takes the bare value.
macro_rules! setters {
    ($($field:ident: $argument:ty $(as $converted:ty)?,)+) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, value: $argument) -> Self {
            $(let value: $converted = value.into();)?
            self.$field = value.into();
            self
        }
    )+};
}
