//! Finds the offsets of kernel fields. rustc emits no CO-RE relocations, and the libraries that
//! build every type take longer than the whole start-up may.

use agent_common::settings::Offsets;
use anyhow::{Context, Result, bail, ensure};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const X86: bool = cfg!(target_arch = "x86_64");
/// `THREAD_SIZE`, without KASAN.
const KERNEL_STACK: u32 = 16 << 10;

// Kinds, from include/uapi/linux/btf.h.
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;

struct Btf<'a> {
    /// Each type: its name, its kind and member count, its size, and then its members.
    types: Vec<&'a [[u8; 4]]>,
    strings: &'a [u8],
    /// The few types that have members.
    compound: Vec<&'a [[u8; 4]]>,
}

fn word(words: &[[u8; 4]], index: usize) -> u32 {
    words.get(index).map_or(0, |word| u32::from_ne_bytes(*word))
}

fn kind(entry: &[[u8; 4]]) -> u32 {
    (word(entry, 1) >> 24) & 0x1f
}

impl<'a> Btf<'a> {
    fn parse(bytes: &'a [u8]) -> Result<Self> {
        let header = bytes.as_chunks().0;
        ensure!(word(header, 0) & 0xffff == 0xeb9f, "it is not BTF");
        let section = |index| {
            let start = word(header, 1) as usize + word(header, index) as usize;
            bytes.get(start..start + word(header, index + 1) as usize).context("it is cut short")
        };
        let mut rest = section(2)?.as_chunks().0;
        let mut types = Vec::with_capacity(rest.len() / 6);
        while !rest.is_empty() {
            let members = word(rest, 1) as usize & 0xff_ffff;
            let extra = match kind(rest) {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                3 => 3,
                ENUM | 13 => 2 * members,
                STRUCT | UNION | 15 | 19 => 3 * members,
                // Later kinds describe code, and follow the kernel's own types.
                _ => break,
            };
            types.push(rest.split_off(..3 + extra).context("it is cut short")?);
        }
        let compound =
            types.iter().copied().filter(|entry| matches!(kind(entry), STRUCT | ENUM)).collect();
        Ok(Self { types, strings: section(4)?, compound })
    }

    fn is_named(&self, entry: &[[u8; 4]], name: &str) -> bool {
        let text = self.strings.get(word(entry, 0) as usize..).unwrap_or_default();
        text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
    }

    fn find(&self, wanted: u32, name: &'static str) -> Result<Type<'_>> {
        let entry =
            self.compound.iter().find(|entry| kind(entry) == wanted && self.is_named(entry, name));
        Ok(Type {
            btf: self,
            name,
            entry: entry.with_context(|| format!("it has no type {name}"))?,
        })
    }

    fn typedef_id(&self, name: &str) -> Result<u32> {
        let before = self
            .types
            .iter()
            .position(|entry| kind(entry) == TYPEDEF && self.is_named(entry, name));
        Ok(before.with_context(|| format!("it has no type {name}"))? as u32 + 1)
    }

    /// In bits. It looks inside anonymous members too.
    fn offset(&self, entry: &[[u8; 4]], name: &str) -> Option<u32> {
        if !matches!(kind(entry), STRUCT | UNION) {
            return None;
        }
        entry[3..].chunks_exact(3).find_map(|member| {
            let offset = word(member, 2) & 0xff_ffff;
            if word(member, 0) == 0 {
                let inner = self.types.get((word(member, 1) as usize).checked_sub(1)?)?;
                return Some(offset + self.offset(inner, name)?);
            }
            self.is_named(member, name).then_some(offset)
        })
    }
}

struct Type<'a> {
    btf: &'a Btf<'a>,
    name: &'static str,
    entry: &'a [[u8; 4]],
}

impl Type<'_> {
    fn field(&self, name: &str) -> Result<u32> {
        Ok(self.bit(name)? / 8)
    }

    fn bit(&self, name: &str) -> Result<u32> {
        self.btf
            .offset(self.entry, name)
            .with_context(|| format!("{} has no field {name}", self.name))
    }

    fn constant(&self, name: &str) -> Result<u32> {
        match self.entry[3..].chunks_exact(2).find(|member| self.btf.is_named(member, name)) {
            Some(member) => Ok(word(member, 1)),
            None => bail!("{} has no value {name}", self.name),
        }
    }
}

pub struct KernelTypes {
    pub offsets: Offsets,
    /// The id of the type of the tracepoint `sched_switch`.
    pub switch_type: u32,
}

/// For cgroup v2, or for the `perf_event` hierarchy of cgroup v1.
pub fn read(cgroup_v1: bool) -> Result<KernelTypes> {
    let bytes = std::fs::read(VMLINUX).with_context(|| {
        format!("cannot read {VMLINUX}; the kernel must be built with CONFIG_DEBUG_INFO_BTF")
    })?;
    let find = |btf: Btf| {
        Ok(KernelTypes {
            offsets: look_up(&btf, cgroup_v1)?,
            switch_type: btf.typedef_id("btf_trace_sched_switch")?,
        })
    };
    Btf::parse(&bytes).and_then(find).with_context(|| format!("cannot use {VMLINUX}"))
}

fn look_up(btf: &Btf, cgroup_v1: bool) -> Result<Offsets> {
    let structure = |name| btf.find(STRUCT, name);
    let (task, css_set) = (structure("task_struct")?, structure("css_set")?);
    let (cgroup, css) = (structure("cgroup")?, structure("cgroup_subsys_state")?);
    let (node, pid, upid) = (structure("kernfs_node")?, structure("pid")?, structure("upid")?);
    let memory = structure("mm_struct")?;
    let ancestor_ids = cgroup.field("ancestor_ids");
    Ok(Offsets {
        task_cgroups: task.field("cgroups")?,
        task_tgid: task.field("tgid")?,
        task_pid: task.field("pid")?,
        task_group_leader: task.field("group_leader")?,
        task_start_time: task.field("start_time")?,
        task_exec_id: task.field("self_exec_id")?,
        task_thread_pid: task.field("thread_pid")?,
        task_utime: task.field("utime")?,
        task_stime: task.field("stime")?,
        task_on_cpu: task.field("on_cpu")?,
        task_migrated: task.bit("sched_migrated").unwrap_or(0),
        task_signal: task.field("signal")?,
        task_comm: task.field("comm")?,
        task_compat: task.field("thread_info")?
            + structure("thread_info")?.field(if X86 { "status" } else { "flags" })?,
        task_memory: task.field("mm")?,
        task_stack: task.field("stack")?,
        // On arm64 it is `tp_value`, the first field of `uw`.
        task_thread_pointer: task.field("thread")?
            + structure("thread_struct")?.field(if X86 { "fsbase" } else { "uw" })?,
        task_signal_stack: task.field("sas_ss_sp")?,
        task_signal_stack_size: task.field("sas_ss_size")?,
        memory_start_code: memory.field("start_code")?,
        memory_start_stack: memory.field("start_stack")?,
        stack_user_registers: match btf.find(ENUM, "bpf_func_id")?.constant("BPF_FUNC_task_pt_regs")
        {
            Ok(_) => 0,
            Err(_) => {
                KERNEL_STACK.max(rustix::param::page_size() as u32)
                    - word(structure("pt_regs")?.entry, 2)
            }
        },
        registers_syscall: structure("pt_regs")?.field(if X86 {
            "orig_ax"
        } else {
            "syscallno"
        })?,
        signal_threads: structure("signal_struct")?.field("nr_threads")?,
        css_set_member: if cgroup_v1 {
            css_set.field("subsys")?
                + 8 * btf.find(ENUM, "cgroup_subsys_id")?.constant("perf_event_cgrp_id")?
        } else {
            css_set.field("dfl_cgrp")?
        },
        css_cgroup: css.field("cgroup")?,
        cgroup_parent: cgroup.field("self")? + css.field("parent")?,
        cgroup_node: cgroup.field("kn")?,
        cgroup_level: cgroup.field("level")?,
        ancestors_are_ids: ancestor_ids.is_ok().into(),
        cgroup_ancestors: ancestor_ids.or_else(|_| cgroup.field("ancestors"))?,
        cgroup_root: cgroup.field("root")?,
        root_hierarchy: structure("cgroup_root")?.field("hierarchy_id")?,
        node_id: node.field("id")?,
        node_name: node.field("name")?,
        pid_level: pid.field("level")?,
        pid_numbers: pid.field("numbers")?,
        upid_size: word(upid.entry, 2),
        upid_namespace: upid.field("ns")?,
        namespace_inode: structure("pid_namespace")?.field("ns")?
            + structure("ns_common")?.field("inum")?,
    })
}
