//! The socket's file in the store's directory.

use std::{
    fs::File,
    io,
    os::{
        fd::AsRawFd,
        unix::{
            fs::MetadataExt,
            net::{SocketAddr, UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid},
    io::Errno,
};

pub(crate) const NAME: &str = "admin.sock";

/// Removes the socket's file when dropped.
pub(crate) struct SocketFile {
    dir: File,
    inode: u64,
}

/// Listens in a store's directory. The caller holds the store, so a socket that is there is stale.
pub(crate) fn listen(store: &Path) -> io::Result<(UnixListener, SocketFile)> {
    let dir = open_dir(store)?;
    match rustix::fs::unlinkat(&dir, NAME, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(error) => return Err(error.into()),
    }
    let listener = bind_privately(&address(store, &dir))?;
    listener.set_nonblocking(true)?;
    let file = SocketFile { inode: inode(&dir)?, dir };
    if rustix::process::geteuid().is_root() {
        let owner = file.dir.metadata()?;
        let (user, group) = (Uid::from_raw(owner.uid()), Gid::from_raw(owner.gid()));
        rustix::fs::chownat(&file.dir, NAME, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW)?;
    }
    Ok((listener, file))
}

#[cfg(target_os = "linux")]
fn bind_privately(path: &Path) -> io::Result<UnixListener> {
    use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Linux gives the file the mode of the unbound socket, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, 1024)?;
    Ok(socket.into())
}

#[cfg(not(target_os = "linux"))]
fn bind_privately(path: &Path) -> io::Result<UnixListener> {
    let listener = UnixListener::bind(path)?;
    rustix::fs::chmod(path, Mode::RUSR | Mode::WUSR)?;
    Ok(listener)
}

pub(crate) fn connect(store: &Path) -> io::Result<UnixStream> {
    let dir = open_dir(store)?;
    UnixStream::connect(address(store, &dir))
}

/// Whether the other end runs as root or as this process's own user.
#[cfg(target_os = "linux")]
pub(crate) fn has_our_rights(peer: &UnixStream) -> bool {
    let peer = rustix::net::sockopt::socket_peercred(peer);
    peer.is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn has_our_rights(_: &UnixStream) -> bool {
    // Without the peer's credentials, only the socket's mode tells: it admits the owner and root.
    !rustix::process::geteuid().is_root()
}

fn open_dir(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}

/// A socket's address holds about a hundred bytes. A longer path goes through the open directory.
fn address(store: &Path, dir: &File) -> PathBuf {
    let path = store.join(NAME);
    match SocketAddr::from_pathname(&path) {
        Ok(_) => path,
        Err(_) => format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd()).into(),
    }
}

fn inode(dir: &File) -> io::Result<u64> {
    Ok(rustix::fs::statat(dir, NAME, AtFlags::SYMLINK_NOFOLLOW)?.st_ino)
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If the store was closed first, the name may belong to its next holder by now.
        if inode(&self.dir).is_ok_and(|inode| inode == self.inode) {
            let _ = rustix::fs::unlinkat(&self.dir, NAME, AtFlags::empty());
        }
    }
}
