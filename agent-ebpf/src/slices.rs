//! Credits each CPU's counters to the owner of its current slice.

use agent_common::counters::{self, CpuState, Slot, role};
use agent_common::settings::pid_rule;
use agent_common::{CgroupId, Loss, Owner, limits};
use aya_ebpf::helpers::{bpf_ktime_get_ns, bpf_perf_event_read};

use crate::cgroups;
use crate::kernel::{Memory, Task};
use crate::maps::{self, CPUS, EVENTS, PIDS, READINGS, SLOTS, setting};

#[inline(always)]
pub fn role_of<M: Memory>(task: Task<M>) -> u64 {
    let (rule, agent) = (setting!(pid_rule), setting!(agent_pid));
    if task.is_idle() {
        return role::IDLE;
    } else if rule | agent == 0 {
        return role::WATCHED;
    }
    let pid = task.pid();
    if rule != pid_rule::UNUSED {
        // A later process with the same pid is not the one that was named.
        // SAFETY: a hash value stays readable until the program ends.
        let listed =
            PIDS.get_ptr(pid).is_some_and(|started_by| task.start_time() <= unsafe { *started_by });
        if listed != (rule == pid_rule::ONLY) {
            return role::EXCLUDED;
        }
    }
    if agent != 0 && pid == agent { role::AGENT } else { role::WATCHED }
}

#[inline(always)]
pub fn switch<M: Memory>(previous: Task<M>, next: Task<M>) {
    let Some((cpu, state)) = maps::this_cpu() else { return };
    pass_cpu(cpu, state, previous, next);
    // perf counts the switch just after this tracepoint, when the slice is already the next task's.
    state.switches += 1;
    let role = role_of(next);
    if next.css_set() != state.css_set || role != state.role {
        hand_over(cpu, state, next, role);
    }
    if setting!(migrations_column) != 0 {
        state.migrated |= next.has_migrated();
    }
}

/// Ends this CPU's slice and starts another for the running task.
#[inline(always)]
pub fn flush() {
    let Some((cpu, state)) = maps::this_cpu() else { return };
    let task = Task::current();
    pass_cpu(cpu, state, task, task);
    state.migrated = 1;
    hand_over(cpu, state, task, role_of(task));
}

#[inline(always)]
fn pass_cpu<M: Memory>(cpu: u32, state: &mut CpuState, previous: Task<M>, next: Task<M>) {
    if previous.0 != state.task {
        catch_up(cpu, state, Task::at(previous.0));
    }
    state.task = next.0;
    if setting!(split_time) != 0 {
        let [user, system] = previous.ticks();
        state.ticks[0] += user - state.ticks_at_switch[0];
        state.ticks[1] += system - state.ticks_at_switch[1];
        state.ticks_at_switch = next.ticks();
    }
}

/// Deals with a task that got the CPU in a switch that the kernel did not report.
///
/// If the slice began at the last reported switch, the task has had nearly all of it, and gets it.
/// Otherwise nothing tells whose it was, and it is dropped.
#[inline(never)]
fn catch_up(cpu: u32, state: &mut CpuState, found: Task) {
    (state.ticks_at_switch, state.migrated) = (found.ticks(), 1);
    let role = role_of(found);
    if state.task == 0 || (found.css_set() == state.css_set && role == state.role) {
        return;
    }
    let (old_subtree, is_theirs) =
        (state.owner.subtree, state.switches == 0 && state.role != role::IDLE);
    set_owner(cpu, state, found, role);
    if old_subtree | state.owner.subtree != 0 {
        maps::lose(Loss::UnseenSwitches);
    }
    if !is_theirs {
        (state.slot, state.css_set) = (0, 0);
    }
}

#[inline(always)]
fn hand_over<M: Memory>(cpu: u32, state: &mut CpuState, next: Task<M>, role: u64) {
    let (old_slot, old_subtree) = (state.slot, state.owner.subtree);
    set_owner(cpu, state, next, role);
    if old_subtree | state.owner.subtree != 0 {
        close_slice(cpu, old_slot, old_subtree);
    }
}

#[inline(always)]
fn set_owner<M: Memory>(cpu: u32, state: &mut CpuState, task: Task<M>, role: u64) {
    state.css_set = task.css_set();
    state.role = role;
    state.owner = Owner::NOBODY;
    state.slot = 0;
    if role != role::IDLE {
        let cgroup = task.cgroup();
        take_slot(cpu, cgroup.id().0, maps::untyped(&mut state.scratch, cgroup.0));
    }
}

maps::global! {
    /// Makes a cgroup the owner. Its slot also remembers whether it is selected.
    fn take_slot(cpu: u32, id: u64, cgroup: u64) -> u64 {
        maps::entry(&CPUS, cpu).map_or(0, |state| {
            find_slot(cpu, state, CgroupId(id), cgroup);
            state.slot
        })
    }

    /// Credits the slice to the slot numbered `slot`, or drops it if that is 0.
    fn close_slice(cpu: u32, slot: u64, subtree: u64) -> u64 {
        maps::entry(&CPUS, cpu).map_or(0, |state| {
            credit(cpu, state, slot, subtree);
            state.since
        })
    }
}

#[inline(always)]
fn find_slot(cpu: u32, state: &mut CpuState, id: CgroupId, cgroup: u64) {
    let slots = setting!(slots_per_cpu);
    let generation = maps::generation() & 1;
    let table = counters::table_start(cpu, generation, slots);
    let found = (0..maps::opaque(limits::SLOT_PROBES)).find_map(|attempt| {
        let index = table + counters::probe(id, attempt, slots);
        let slot = maps::entry(&SLOTS, index)?;
        (slot.owner.cgroup == id || slot.owner.cgroup == CgroupId(0)).then_some((index, slot))
    });
    state.owner.cgroup = id;
    state.owner.subtree = match &found {
        Some((_, slot)) if slot.owner.cgroup == id => slot.owner.subtree,
        _ => cgroups::subtree(cgroup),
    };
    // An excluded task still has an owner, since its subtree's events count it and must be read.
    let is_counted = state.owner.subtree != 0 && state.role != role::EXCLUDED;
    match found {
        Some((index, slot)) => {
            if slot.owner.cgroup != id {
                slot.owner = state.owner;
                maps::take(&mut state.slots_taken[generation as usize], slots / 4);
            }
            if is_counted {
                state.slot = u64::from(index) + 1;
            }
        }
        None if is_counted => maps::lose(Loss::Slices),
        None => {}
    }
}

#[inline(always)]
fn credit(cpu: u32, state: &mut CpuState, slot: u64, subtree: u64) {
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    let mut slot = maps::entry(&SLOTS, (slot as u32).wrapping_sub(1));
    if let Some(slot) = &mut slot {
        slot.nanoseconds += now - state.since;
        slot.switches += state.switches;
        slot.ticks[0] += state.ticks[0];
        slot.ticks[1] += state.ticks[1];
    }
    (state.since, state.switches, state.ticks) = (now, 0, [0, 0]);

    let (in_cpu, in_cgroup) = (setting!(cpu_columns), setting!(cgroup_columns));
    let first_event = cpu * setting!(events_per_cpu);
    // A read is a large part of the cost of a switch, and few slices have a migration.
    let unchanged =
        if core::mem::take(&mut state.migrated) == 0 { setting!(migrations_column) } else { 0 };
    read_columns(first_event, &mut slot, 0, in_cpu, unchanged);
    // An event in cgroup scope counts only while its subtree runs, so it needs no baseline when the
    // subtree gets the CPU. What it counts after this read goes to the subtree's next slice here.
    if subtree != 0 {
        read_columns(
            first_event + (subtree as u32 - 1) * in_cgroup,
            &mut slot,
            in_cpu,
            in_cgroup,
            0,
        );
    }
}

/// `skipped` is one more than a column that is not read, or 0.
#[inline(always)]
fn read_columns(
    first_event: u32,
    slot: &mut Option<&mut Slot>,
    first: u32,
    count: u32,
    skipped: u32,
) {
    for column in (first..first + count).filter(|column| column + 1 != skipped) {
        let index = first_event + column;
        let Some(last) = maps::entry(&READINGS, index) else { return };
        // SAFETY: the first argument is a perf event array.
        let reading =
            unsafe { bpf_perf_event_read((&raw const EVENTS).cast_mut().cast(), index.into()) };
        let gain = counters::advance(last, reading);
        if let Some(slot) = slot {
            *self::column(slot, column) += gain;
        }
    }
}

#[inline(always)]
pub fn column(slot: &mut Slot, column: u32) -> &mut u64 {
    // SAFETY: the map's values have room for every column, which the verifier checks.
    unsafe { &mut *core::ptr::from_mut(slot).add(1).cast::<u64>().add(column as usize) }
}
