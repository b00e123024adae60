//! Finds the separate files that hold an object's debug information.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use object::{Object, ObjectSection};

use super::contents::{Contents, Elf, Parts};
use super::root::Root;

const DEBUG: &str = "/usr/lib/debug";

pub fn build_id(elf: &Elf) -> Vec<u8> {
    elf.build_id().ok().flatten().unwrap_or_default().into()
}

/// A debug file has the build id of its program, but not the code.
pub fn has_code(elf: &Elf) -> bool {
    elf.section_by_name(".text").is_none_or(|text| text.file_range().is_some())
}

fn by_build_id(id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_at_checked(1)?;
    Some(format!("{DEBUG}/.build-id/{}/{}.debug", hex::encode(first), hex::encode(rest)).into())
}

fn has_build_id(contents: &Rc<Contents>, id: &[u8]) -> bool {
    Parts::new(contents).elf().is_some_and(|elf| build_id(&elf) == id)
}

/// The host's debug packages serve containers too, but only by build id: a path that came from a
/// container is never opened outside it.
fn in_store(id: &[u8], root: &Root) -> Option<Rc<Contents>> {
    let path = by_build_id(id)?;
    let open = |root: &Root| {
        Contents::new(root.open(&path)?).filter(|contents| has_build_id(contents, id))
    };
    open(root).or_else(|| open(&root.host()?))
}

/// The debug file of the object at `path`, by build id or by `.gnu_debuglink`.
pub fn separate(elf: &Elf, path: &Path, root: &Root) -> Option<Rc<Contents>> {
    let id = build_id(elf);
    in_store(&id, root).or_else(|| {
        let (name, checksum) = elf.gnu_debuglink().ok()??;
        let (name, beside) = (Path::new(OsStr::from_bytes(name)).file_name()?, path.parent()?);
        let places = [
            beside.into(),
            beside.join(".debug"),
            Path::new(DEBUG).join(beside.strip_prefix("/").ok()?),
        ];
        let files =
            places.into_iter().map(|place: PathBuf| place.join(name)).filter(|place| place != path);
        files.filter_map(|file| Contents::new(root.open(&file)?)).find(|contents| {
            match id.as_slice() {
                [] => contents.checksum() == Some(checksum),
                id => has_build_id(contents, id),
            }
        })
    })
}

/// The file into which `dwz` moved what several debug files share.
pub fn supplement(elf: &Elf, root: &Root) -> Option<Rc<Contents>> {
    let (path, id) = elf.gnu_debugaltlink().ok()??;
    let named = root.open(Path::new(OsStr::from_bytes(path))).and_then(Contents::new);
    named.filter(|contents| has_build_id(contents, id)).or_else(|| in_store(id, root))
}
