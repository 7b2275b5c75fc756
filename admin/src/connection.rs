//! A client's end of the socket.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use crate::{
    Error, Reply, Request, Result,
    session::Emit,
    socket,
    wire::{Answer, Framer, GREETING},
};

pub(crate) struct Connection {
    stream: UnixStream,
    framer: Framer,
}

/// How an exchange with the holder ended.
pub(crate) enum Ending {
    Answered(Result<Reply>),
    /// The holder is gone, and the request changed nothing.
    NotRun,
    /// The holder is gone, and may have run the request.
    Cut,
}

impl Connection {
    /// Gives `None` if nobody listens, and an error that says why a listener is of no use.
    pub fn open(store: &Path, timeout: Duration) -> Result<Option<Self>, String> {
        use ErrorKind::*;
        match Self::greet(store, timeout) {
            Ok((connection, GREETING)) => Ok(Some(connection)),
            Ok(_) => Err("it speaks another version; use the walq that matches it".to_owned()),
            Err(error) => match error.kind() {
                NotFound | ConnectionRefused => Ok(None),
                WouldBlock => Err("it does not answer; is the process stopped?".to_owned()),
                UnexpectedEof | ConnectionReset | BrokenPipe => {
                    Err("it hangs up; it may have too many clients".to_owned())
                }
                _ => Err(error.to_string()),
            },
        }
    }

    fn greet(store: &Path, timeout: Duration) -> io::Result<(Self, [u8; GREETING.len()])> {
        let mut stream = socket::connect(store)?;
        stream.set_read_timeout(Some(timeout))?;
        stream.write_all(&GREETING)?;
        let mut greeting = [0; GREETING.len()];
        stream.read_exact(&mut greeting)?;
        stream.set_read_timeout(None)?;
        Ok((Self { stream, framer: Framer::default() }, greeting))
    }

    /// An error leaves the connection of no further use.
    pub fn exchange(&mut self, request: &mut Request, emit: Emit<'_>) -> Result<Ending> {
        match self.framer.send(&self.stream, request) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                return Err(Error::refused(error));
            }
            Err(_) => return Ok(Ending::NotRun),
        }
        loop {
            match self.framer.receive(&self.stream) {
                Ok(Answer::Page(reply)) => {
                    if let Reply::Records(page) = &reply {
                        request.resume_after(page);
                    }
                    emit(reply)?;
                }
                Ok(Answer::Done(reply)) => return Ok(Ending::Answered(Ok(reply))),
                Ok(Answer::Failed(why)) => return Ok(Ending::Answered(Err(Error::Refused(why)))),
                Ok(Answer::Leaving) => return Ok(Ending::NotRun),
                Err(_) => return Ok(Ending::Cut),
            }
        }
    }
}
