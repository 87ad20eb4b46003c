//! The safe Rust API and the extensions to VIPL, between real processes.

mod c_calls;
mod common;
mod connecting;
mod event_fds;
mod futures;
mod handlers;
mod messages;
mod ownership;
mod rdma;
mod srq;
mod suspend;
mod suspend_edges;
mod suspend_refusals;
mod traffic;

use std::process::ExitCode;

use vipl_tests::cases;

fn main() -> ExitCode {
    let everywhere = cases![
        srq::a_thousand_vis_are_served_from_256_buffers,
        srq::low_water_asks_once_for_a_refill,
        srq::a_dead_vi_flushes_only_what_it_took,
        srq::a_starved_vi_that_goes_holds_up_no_other,
        srq::it_refuses_destruction_while_in_use,
        srq::bad_input_changes_nothing,
        suspend::the_server_suspends_100_times,
        suspend::the_client_suspends_100_times,
        suspend::both_suspend_100_times,
        suspend::unreliable_vis_lose_nothing_either,
        suspend::both_suspend_and_resume_in_every_order,
        suspend::peers_stay_connected_and_their_work_waits,
        suspend::listeners_queues_and_handlers_carry_on,
        suspend::a_connection_within_the_process_comes_back,
        suspend::a_peer_that_cannot_settle_fails_it_and_traffic_carries_on,
        suspend::a_peer_that_dies_suspended_is_lost_after_its_time,
        suspend::a_peer_that_returns_too_late_is_lost_to_both,
        suspend::a_resume_in_another_job_finds_its_peer,
        suspend::a_resume_that_fails_can_be_tried_again,
        suspend::everything_can_be_dropped_while_suspended,
        suspend_edges::a_send_that_waits_for_the_resume_needs_no_receive_until_then,
        suspend_edges::starved_vis_keep_their_messages,
        suspend_edges::last_words_survive_a_suspension_that_meets_the_disconnect,
        suspend_edges::the_server_resumes_at_another_address,
        suspend_edges::the_client_resumes_at_another_address,
        suspend_edges::both_suspend_and_the_server_moves,
        suspend_edges::both_suspend_and_the_client_moves,
        suspend_refusals::a_pending_notify,
        suspend_refusals::a_handler_cannot_suspend_and_one_that_has_run_is_no_obstacle,
        suspend_refusals::an_event_descriptor,
        suspend_refusals::a_shared_region,
        suspend_refusals::a_connection_being_made,
        suspend_refusals::a_blocked_call,
        suspend_refusals::a_waiting_future_is_no_obstacle,
        suspend_refusals::nothing_takes_a_resource_while_suspended,
        messages::every_size_arrives_whole,
        messages::the_same_buffer_comes_back_and_receives_to_its_capacity,
        messages::gather_scatter_and_immediate,
        messages::a_flushed_send_can_be_posted_again,
        messages::a_receive_on_an_idle_vi_is_flushed,
        messages::buffers_come_back_from_every_fault,
        messages::buffers_come_back_in_order_when_the_peer_dies,
        messages::messages_outlive_a_sender_that_has_exited,
        messages::a_wait_says_why_nothing_came,
        messages::halves_work_on_two_threads,
        messages::one_half_keeps_the_connection_and_can_end_the_wait_of_the_other,
        ownership::drops_in_any_order_leave_nothing,
        ownership::objects_work_after_their_nic_is_dropped,
        ownership::what_is_forgotten_stays_allocated,
        ownership::a_refused_destroy_hands_the_vi_back,
        ownership::a_refused_destroy_hands_the_cq_and_the_tag_back,
        ownership::bad_input_is_explained,
        connecting::a_listener_keeps_its_claim_between_accepts,
        connecting::a_request_is_rejected_dropped_or_accepted_at_the_second_try,
        connecting::peers_connect_again_and_again,
        rdma::writes_and_reads_reach_a_passive_target,
        rdma::the_last_word_announces_the_whole_write,
        rdma::a_write_with_a_word_consumes_a_receive,
        rdma::a_peer_reaches_only_what_it_may,
        rdma::a_region_can_be_dropped_under_fire,
        handlers::one_cq_serves_many_vis,
        handlers::a_queue_with_a_cq_is_waited_for_only_there,
        handlers::a_handler_renews_itself,
        handlers::a_drop_waits_for_a_running_handler,
        handlers::a_handler_may_drop_the_last_of_everything,
        handlers::a_handler_that_panics_stops_no_other,
        handlers::the_error_handler_hears_what_no_descriptor_can_say,
        event_fds::work_queues_lose_no_wake_up,
        event_fds::a_cq_loses_no_wake_up,
        event_fds::a_listener_loses_no_wake_up,
        event_fds::it_is_readable_for_what_finished_before_it_was_asked_for,
        futures::accept_connect_send_receive_and_rdma,
        futures::one_thread_runs_both_ends,
        futures::halves_and_a_cq_share_a_task,
        futures::dropped_receives_lose_no_message,
        futures::dropped_and_forgotten_sends_arrive_whole,
        futures::dropped_attempts_leave_the_vi_idle_and_the_listener_whole,
        futures::a_task_that_never_has_to_wait_still_yields,
        futures::only_the_latest_waker_is_kept_and_called,
        futures::a_waker_whose_clones_differ_causes_no_busy_loop,
        futures::a_drop_does_not_block_and_causes_no_refusal,
        futures::a_waker_may_drop_the_last_of_everything,
        futures::a_dropped_accept_leaves_nobody_waiting,
        c_calls::a_server_on_event_fds_and_a_shared_queue,
        c_calls::bad_handles_are_refused,
        c_calls::bad_arguments_change_nothing,
        c_calls::suspend_gives_its_reason_as_text,
    ];
    // These are about shared memory, or use no transport.
    let shm = cases![
        suspend::a_resume_moves_from_shm_to_tcp_and_back,
        messages::a_buffer_is_written_like_a_cursor,
        ownership::misuse_panics_and_touches_nothing,
        ownership::errors_convert_with_the_question_mark,
        rdma::a_region_copies_any_range,
        handlers::a_cq_grows,
    ];
    let tcp = cases![suspend::a_resume_with_another_key_is_not_admitted,];
    let shm = shm.into_iter().map(|case| case.only_on("shm"));
    let tcp = tcp.into_iter().map(|case| case.only_on("tcp"));
    vipl_tests::run(everywhere.into_iter().chain(shm).chain(tcp).collect())
}
