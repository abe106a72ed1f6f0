#include <cmath>
#include <csignal>
#include <limits>

#include <boost/test/unit_test.hpp>

#include "engine/support/file_checks.hpp"
#include "spikeguard/stop_on_signal.hpp"
#include "support/plain_gradients.hpp"
#include "support/thread_job.hpp"

BOOST_AUTO_TEST_SUITE(guard_ranks)

using namespace spikeguard;
using namespace spikeguard::test;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
constexpr double infinity = std::numeric_limits<double>::infinity();

BOOST_AUTO_TEST_CASE(a_fault_on_each_rank_in_turn_gives_one_verdict_that_names_it) {
  for (const double fault : {not_a_number, infinity, 9.0}) {
    run_ranks(4, [&](Communicator& communicator) {
      Guard guard(communicator, quietly());
      for (int culprit = 0; culprit < communicator.size(); ++culprit) {
        warm_up(guard, communicator);
        PlainGradients gradients(communicator, {{0.6}, {0.8, 0}});
        const Verdict verdict =
            check_loss(guard, communicator.rank() == culprit ? fault : 2, &gradients);
        BOOST_TEST(!verdict.applied);
        BOOST_TEST(gradients.averagings == 0);
        BOOST_TEST_REQUIRE(verdict.events.size() == 1);
        BOOST_TEST(verdict.events[0].ranks == std::vector{culprit});
        BOOST_TEST(!verdict.events[0].host.empty());
        for (const std::string& text : communicator.all_gather(describe(verdict.events[0]))) {
          BOOST_TEST(text == describe(verdict.events[0]));
        }
      }
    });
  }
}

BOOST_AUTO_TEST_CASE(a_healthy_batch_costs_one_collective_however_much_is_observed) {
  run_ranks(3, [](Communicator& communicator) {
    Guard guard(communicator, quietly({.signals = {{"accuracy", {}}, {"aux", {}}}}));
    const std::size_t before = collectives(communicator);
    for (int batch = 0; batch < 20; ++batch) {
      for (int micro = 0; micro < 4; ++micro) guard.observe(2 + jitter(batch, micro));
      guard.observe("accuracy", 0.5);
      guard.observe("aux", 7);
      PlainGradients gradients(communicator, {{1}, {2}, {3}}, Placement::sharded);
      guard.check({.gradients = &gradients});
    }
    BOOST_TEST(collectives(communicator) - before == 20);
  });
}

BOOST_AUTO_TEST_CASE(the_loss_is_weighted_and_a_weightless_rank_is_no_fault) {
  run_ranks(3, [](Communicator& communicator) {
    Guard guard(communicator, quietly());
    const int rank = communicator.rank();
    guard.observe(rank == 2 ? not_a_number : 1.0 + rank, rank == 2 ? 0 : 1 + (2 * rank));
    PlainGradients gradients(communicator, {{rank == 2 ? not_a_number : 3}});
    const Verdict verdict = guard.check({.gradients = &gradients});
    BOOST_TEST(verdict.events.empty());
    BOOST_TEST(verdict.loss == 1.75);
    BOOST_TEST(gradients.values[0][0] == 2);
  });
}

BOOST_AUTO_TEST_CASE(shards_give_the_whole_norm_and_one_verdict) {
  run_ranks(3, [](Communicator& communicator) {
    Guard guard(communicator, quietly({.max_grad_norm = 2.5}));
    const auto shard = [&](double second) {
      const std::vector<std::vector<std::vector<double>>> shards{{{3}}, {{0}, {second}}, {}};
      return PlainGradients(communicator, shards[communicator.rank()], Placement::sharded);
    };
    PlainGradients healthy = shard(4);
    BOOST_TEST(check_loss(guard, 2, &healthy).grad_norm == 5);
    if (communicator.rank() == 0) BOOST_CHECK_CLOSE(healthy.values[0][0], 1.5, 1e-3);

    PlainGradients broken = shard(infinity);
    const Verdict verdict = check_loss(guard, 2, &broken);
    BOOST_TEST(!verdict.applied);
    BOOST_TEST(verdict.events.at(0).ranks == std::vector{1});
    BOOST_TEST(verdict.events.at(0).parameters == "p1");
  });
}

BOOST_AUTO_TEST_CASE(replicated_gradients_count_once_and_huge_ones_stay_finite) {
  run_ranks(4, [](Communicator& communicator) {
    Guard guard(communicator, quietly());
    PlainGradients gradients(communicator, {{3e200, 4e200}}, Placement::replicated);
    BOOST_CHECK_CLOSE(check_loss(guard, 2, &gradients).grad_norm, 5e200, 1e-4);
  });
}

BOOST_AUTO_TEST_CASE(an_average_that_overflows_is_skipped) {
  run_ranks(2, [](Communicator& communicator) {
    Guard guard(communicator, quietly({.on_non_finite_gradient = Action::zero}));
    PlainGradients gradients(communicator, {{1}, {1.5e308}});
    const Verdict verdict = check_loss(guard, 2, &gradients);
    BOOST_TEST(!verdict.applied);
    BOOST_TEST(verdict.events.back().parameters == "p1");
    BOOST_TEST(guard.is_excluded(0));
  });
}

BOOST_AUTO_TEST_CASE(uneven_streams_stop_with_the_shortest_and_say_why) {
  for (const int shortest : {10, 0}) {
    run_ranks(2, [&](Communicator& communicator) {
      Guard guard(communicator, quietly());
      Verdict verdict;
      for (int left = communicator.rank() == 0 ? shortest : 13; verdict.stop == Stop::none;
           --left) {
        verdict = left > 0 ? check_loss(guard, 2) : guard.end_of_data();
      }
      BOOST_TEST((verdict.stop == Stop::uneven_data && !verdict.applied));
      BOOST_TEST(verdict.reason.starts_with("rank 0 ran out of data"));
      BOOST_TEST((guard.position() == Position{shortest, shortest, 1, 0}));
    });
  }
}

BOOST_AUTO_TEST_CASE(one_rank_can_stop_all) {
  run_ranks(3, [](Communicator& communicator) {
    Guard guard(communicator, quietly());
    if (communicator.rank() == 2) guard.request_stop();
    const Verdict verdict = check_loss(guard, 2);
    BOOST_TEST((verdict.stop == Stop::requested && verdict.applied));
    BOOST_TEST(verdict.reason == "rank 2 asked to stop");
    BOOST_TEST((check_loss(guard, 2).stop == Stop::none));
  });
}

BOOST_AUTO_TEST_CASE(a_signal_asks_to_stop_while_the_scope_lives) {
  SingleProcess alone;
  Guard guard(alone, quietly());
  for (const int signal : {SIGTERM, SIGUSR1}) {
    const auto earlier = std::signal(signal, SIG_IGN);
    {
      const StopOnSignal scope(guard);
      std::raise(signal);
      BOOST_TEST((check_loss(guard, 2).stop == Stop::requested));
    }
    BOOST_TEST((std::signal(signal, earlier) == SIG_IGN));
  }
}

BOOST_AUTO_TEST_CASE(a_failure_or_a_departure_is_heard_in_every_call) {
  const std::vector<std::function<void(Guard&)>> calls{[](Guard& guard) { check_loss(guard, 2); },
                                                       &Guard::end_of_data, &Guard::meet};
  for (const auto& call : calls) {
    run_ranks(3, [&](Communicator& communicator) {
      Guard guard(communicator, quietly());
      const bool is_culprit = communicator.rank() == 1;
      BOOST_TEST(throws_saying<RankFailure>("failed at batch 0: disk on fire", [&] {
        is_culprit ? guard.fail("disk on fire") : call(guard);
      }));
      if (!is_culprit) {
        BOOST_TEST(throws_saying<RankFailure>("left the run", [&] { call(guard); }));
      }
      guard.leave();
    });
  }
}

BOOST_AUTO_TEST_CASE(ranks_at_different_batches_are_refused) {
  run_ranks(2, [](Communicator& communicator) {
    Guard guard(communicator, quietly());
    const std::string start = guard.save();
    check_loss(guard, 2);
    if (communicator.rank() == 1) guard.load(start);
    BOOST_TEST(throws_saying<RankFailure>("rank 0 checks batch 1, but rank 1 checks batch 0",
                                          [&] { check_loss(guard, 2); }));
  });
}

BOOST_AUTO_TEST_CASE(options_that_differ_or_are_bad_on_one_rank_are_refused_on_all) {
  for (const auto& [window, words] :
       {std::pair{100, "rank 1: the option loss.window is 100"}, {-1, "loss.window is -1"}}) {
    run_ranks(2, [&](Communicator& communicator) {
      GuardOptions options;
      if (communicator.rank() == 1) options.loss.detector.window = window;
      BOOST_TEST(throws_saying<InputError>(words, [&] { Guard(communicator, options); }));
    });
  }
}

BOOST_AUTO_TEST_CASE(a_rank_that_keeps_failing_is_pointed_at) {
  std::string reports;
  run_ranks(4, [&](Communicator& communicator) {
    Guard guard(communicator, quietly({}, &reports));
    for (int fault = 0; fault < 3; ++fault) {
      BOOST_TEST(reports.find("hardware") == std::string::npos);
      warm_up(guard, communicator, 10);
      PlainGradients gradients(communicator, {{communicator.rank() == 2 ? not_a_number : 1}});
      check_loss(guard, 2, &gradients);
    }
  });
  const std::string last = reports.substr(reports.rfind('\n', reports.size() - 2) + 1);
  BOOST_TEST(last.starts_with("rank 2 on host "), last);
  BOOST_TEST(last.find("hardware") != std::string::npos, last);
}

BOOST_AUTO_TEST_SUITE_END()
