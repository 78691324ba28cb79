//! Gives a shared library a second name, for code that can only load by name.
//!
//! `dlopen` compares a name with the sonames of the loaded libraries before it searches any directory, and `dlsym` also
//! searches a library's dependencies. So an empty library with the soname `name`, which depends on the target, is an alias.
//! The structures are those of the System V ABI for 64-bit ELF.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const HEADER_BYTES: u64 = 64;
const SEGMENT_BYTES: u64 = 56;
const SYMBOL_BYTES: u64 = 24;
const DT_NULL: u64 = 0;
const DT_NEEDED: u64 = 1;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_SONAME: u64 = 14;

/// Makes `dlopen(name)` provide the symbols of the library `target` until the process exits, unless a library of that name
/// is already loaded.
pub(super) fn add_alias(name: &str, target: &Path) -> io::Result<()> {
    let mut header = [0; HEADER_BYTES as usize];
    File::open(target)?.read_exact(&mut header)?;
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"library-alias".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is valid, and has no other owner.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&build_library(header, name.as_bytes(), target.as_os_str().as_bytes()))?;
    // SAFETY: the library has no code.
    let library = unsafe { libloading::Library::new(format!("/proc/self/fd/{}", file.as_raw_fd())) };
    // The loader also identifies the library by that path, so the descriptor's number must not be reused.
    std::mem::forget((library.map_err(io::Error::other)?, file));
    Ok(())
}

/// The file's parts are the header, three segment headers, the dynamic section, the null symbol and the strings. `header`
/// is that of `dependency`, and provides the machine type and the ABI.
fn build_library(mut header: [u8; HEADER_BYTES as usize], soname: &[u8], dependency: &[u8]) -> Vec<u8> {
    let strings = [b"\0", soname, b"\0", dependency, b"\0"].concat();
    let (dynamic_offset, dynamic_bytes) = (HEADER_BYTES + 3 * SEGMENT_BYTES, 6 * 16);
    let symbol_offset = dynamic_offset + dynamic_bytes;
    let string_offset = symbol_offset + SYMBOL_BYTES;
    let dynamic_section = [
        [DT_SONAME, 1],
        [DT_NEEDED, soname.len() as u64 + 2],
        [DT_STRTAB, string_offset],
        [DT_STRSZ, strings.len() as u64],
        [DT_SYMTAB, symbol_offset],
        [DT_NULL, 0],
    ];

    // e_entry, e_phoff and e_shoff; then e_phnum, and no sections.
    header[24..48].copy_from_slice(bytemuck::cast_slice(&[0, HEADER_BYTES, 0]));
    header[56..].copy_from_slice(bytemuck::cast_slice(&[3u16, 0, 0, 0]));
    let mut image = header.to_vec();
    // Without PT_GNU_STACK, the loader would make the stack executable.
    for (kind, offset, size, alignment) in [
        (libc::PT_LOAD, 0, string_offset + strings.len() as u64, 1 << 16),
        (libc::PT_DYNAMIC, dynamic_offset, dynamic_bytes, 8),
        (libc::PT_GNU_STACK, 0, 0, 16),
    ] {
        image.extend_from_slice(bytemuck::cast_slice(&[kind, libc::PF_R | libc::PF_W]));
        // The file offset equals the virtual and the physical address, and the file size equals the memory size.
        image.extend_from_slice(bytemuck::cast_slice(&[offset, offset, offset, size, size, alignment]));
    }
    [&image[..], bytemuck::cast_slice(&dynamic_section), &[0; SYMBOL_BYTES as usize], &strings].concat()
}
