//! Loads programs that aya has parsed and relocated.
//!
//! `aya::EbpfLoader` parses all of the kernel's BTF twice, which takes half of the start-up time
//! and most of the memory. Nor can it give a program a map that was made outside it.

use std::collections::HashMap;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya_obj::generated::{BPF_F_TEST_RUN_ON_CPU, bpf_attach_type, bpf_cmd, bpf_prog_type};
use aya_obj::{EbpfSectionKind, Function, Object, ProgramSection};

use super::bpf::{self, zeroed_attr};
use super::maps::Map;

pub struct Loader {
    object: Object,
    btf: OwnedFd,
    maps: HashMap<String, OwnedFd>,
}

impl Loader {
    /// `given` take the place of the object's maps of their names. The others are made as declared.
    pub fn new<'a>(elf: &[u8], given: impl IntoIterator<Item = &'a Map>) -> Result<Self> {
        let mut object = Object::parse(elf)?;
        let features = aya::features().btf().context("the kernel does not accept BTF")?;
        let types = object
            .fixup_and_sanitize_btf(features)?
            .context("the BPF object has no BTF")?
            .to_bytes();
        let mut attr = zeroed_attr();
        attr.__bindgen_anon_7.btf = types.as_ptr() as u64;
        attr.__bindgen_anon_7.btf_size = types.len() as u32;
        // SAFETY: the pointer and the size are those of `types`.
        let btf = unsafe { bpf::open(bpf_cmd::BPF_BTF_LOAD, &mut attr) }
            .context("cannot load the object's BTF")?;

        let mut maps = HashMap::new();
        for map in given {
            maps.insert(map.name.to_owned(), map.as_fd().try_clone_to_owned()?);
        }
        for (name, declared) in &object.maps {
            if declared.section_kind() != EbpfSectionKind::Rodata && !maps.contains_key(name) {
                maps.insert(
                    name.clone(),
                    MapData::create(declared.clone(), name, None)?
                        .fd()
                        .as_fd()
                        .try_clone_to_owned()?,
                );
            }
        }
        Ok(Self { object, btf, maps })
    }

    pub fn map(&self, name: &str) -> Result<aya::maps::Map> {
        let fd =
            self.maps.get(name).with_context(|| format!("the BPF object has no map {name}"))?;
        Ok(aya::maps::Map::from_map_data(MapData::from_fd(fd.try_clone()?)?)?)
    }

    /// Loads one program with its own values of the object's constants, and some maps of its own.
    ///
    /// `btf_id` is the type of the tracepoint for a `tp_btf` program, and otherwise 0.
    pub fn load(
        &self,
        name: &str,
        constants: &[(&str, &[u8])],
        own_maps: &[Map],
        btf_id: u32,
    ) -> Result<Program> {
        let mut object = self.object.clone();
        object.programs.retain(|other, _| other == name);
        object.patch_map_data(
            constants.iter().map(|&(name, value)| (name, (value, true))).collect(),
        )?;
        let declared = std::mem::take(&mut object.maps);
        let (mut maps, mut frozen) = (Vec::new(), Vec::new());
        for (name, map) in &declared {
            let own = own_maps.iter().find(|own| own.name == name).map(Map::as_fd);
            let fd = match own.or(self.maps.get(name).map(OwnedFd::as_fd)) {
                Some(fd) => fd.as_raw_fd(),
                None => frozen.push_mut(Map::frozen(map.data())?).as_fd().as_raw_fd(),
            };
            maps.push((name.as_str(), fd, map));
        }
        let text = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(maps.into_iter(), &text)?;
        object.relocate_calls(&text)?;
        let program = object
            .programs
            .get(name)
            .with_context(|| format!("the BPF object has no program {name}"))?;
        let function = &object.functions[&program.function_key()];

        self.submit(name, program, function, btf_id, &mut []).map(Program).map_err(|error| {
            let mut log = vec![0; 16 << 20];
            let _ = self.submit(name, program, function, btf_id, &mut log);
            let log = String::from_utf8_lossy(crate::names::until_nul(&log));
            log::debug!("the verifier's log of {name}:\n{log}");
            // The last line has only statistics.
            let reason = log.lines().rev().nth(1).unwrap_or_default();
            anyhow::anyhow!("the kernel refused the BPF program {name}: {error}: {reason}; `agent doctor` shows what this host lacks")
        })
    }

    fn submit(
        &self,
        name: &str,
        program: &aya_obj::Program,
        function: &Function,
        btf_id: u32,
        log: &mut [u8],
    ) -> io::Result<OwnedFd> {
        // Line information is left out: an empty `asm!` gives one instruction two lines, which is refused.
        let functions = function.func_info.func_info_bytes();
        let mut attr = zeroed_attr();
        // SAFETY: the union is zeroed, which is valid for each member.
        let load = unsafe { &mut attr.__bindgen_anon_3 };
        load.prog_type = match program.section {
            ProgramSection::BtfTracePoint => {
                load.expected_attach_type = bpf_attach_type::BPF_TRACE_RAW_TP as u32;
                bpf_prog_type::BPF_PROG_TYPE_TRACING
            }
            ProgramSection::RawTracePoint => bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT,
            ProgramSection::TracePoint => bpf_prog_type::BPF_PROG_TYPE_TRACEPOINT,
            ProgramSection::PerfEvent => bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT,
            _ => return Err(io::ErrorKind::Unsupported.into()),
        } as u32;
        load.prog_name = bpf::short_name(name);
        load.attach_btf_id = btf_id;
        load.license = program.license.as_ptr() as u64;
        (load.insns, load.insn_cnt) =
            (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
        load.prog_btf_fd = self.btf.as_raw_fd() as u32;
        (load.func_info, load.func_info_cnt) =
            (functions.as_ptr() as u64, function.func_info.len() as u32);
        load.func_info_rec_size = function.func_info_rec_size as u32;
        if !log.is_empty() {
            (load.log_level, load.log_buf, load.log_size) =
                (1, log.as_mut_ptr() as u64, log.len() as u32);
        }
        loop {
            // SAFETY: each pointer and count is that of a buffer that outlives the call.
            match unsafe { bpf::open(bpf_cmd::BPF_PROG_LOAD, &mut attr) } {
                // The verifier gives up when a signal arrives.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                loaded => return loaded,
            }
        }
    }
}

pub struct Program(OwnedFd);

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Program {
    /// It stays attached until the result is closed. A `tp_btf` program knows its tracepoint.
    pub fn attach(&self, tracepoint: Option<&str>) -> Result<OwnedFd> {
        let name = tracepoint.map(CString::new).transpose()?;
        let mut attr = zeroed_attr();
        attr.raw_tracepoint.name = name.as_ref().map_or(0, |name| name.as_ptr() as u64);
        attr.raw_tracepoint.prog_fd = self.0.as_raw_fd() as u32;
        // SAFETY: the name is null, or a C string that outlives the call.
        unsafe { bpf::open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attr) }.with_context(|| {
            format!("cannot attach to the tracepoint {}", tracepoint.unwrap_or("of its type"))
        })
    }

    /// Runs a raw tracepoint's program once, with all of its arguments 0.
    pub fn run_on(&self, cpu: u32) -> io::Result<()> {
        let arguments = [0_u64; 12];
        let mut attr = zeroed_attr();
        attr.test.prog_fd = self.0.as_raw_fd() as u32;
        attr.test.ctx_in = arguments.as_ptr() as u64;
        attr.test.ctx_size_in = size_of_val(&arguments) as u32;
        attr.test.flags = BPF_F_TEST_RUN_ON_CPU;
        attr.test.cpu = cpu;
        // SAFETY: the pointer and the size are those of `arguments`.
        unsafe { bpf::call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr) }.map(drop)
    }

    /// A number from its `fdinfo`, if this kernel has it.
    pub fn statistic(&self, name: &str) -> Option<u64> {
        let info =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", self.0.as_raw_fd())).ok()?;
        info.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.trim().parse().ok())
    }
}
