//! `agent serve` and `agent snapshot`.

mod history;
mod metrics;
mod network;
mod prometheus;
mod stalls;

use self::history::*;
use self::metrics::*;
use self::network::*;
use self::prometheus::*;
use self::stalls::*;

crate::tests! {
    counts_are_exported_and_kept: [Root],
    hardware_counts_are_exported: [Root, ExactPmu],
    options_come_from_the_environment: [Root, Native],
    a_removed_cgroup_lingers_and_one_made_again_goes_on: [Root, Native],
    series_past_the_cap_are_summed_and_counted: [Root, Native],
    ten_thousand_cgroups_leave_nothing_behind: [Root, Native],
    prometheus_scrapes_it_and_runs_every_query: [Root, Tools],
    history_outlives_sigterm_kill_and_damage: [Root, Native],
    history_is_bounded_by_age_and_by_bytes: [Root, Native],
    a_day_is_merged_and_too_much_is_refused: [Root, Native],
    a_full_disk_stops_history_and_not_metrics: [Root, Native],
    bad_settings_are_refused_with_their_cause: [Root, Native],
    code_is_closed_to_all_but_root_and_the_token: [Root, Native],
    profiles_have_their_own_seconds_and_add_no_files: [Root, Tools],
    idle_and_slow_clients_keep_nobody_out: [Root, Native],
    health_fails_while_collection_stalls: [Root, Native],
    a_hung_resolver_costs_no_counts_and_holds_up_no_exit: [Root, Native],
}
