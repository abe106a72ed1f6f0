#include "logs/event_writer.hpp"
#include "logs/reading.hpp"

namespace spikeguard::logs::test {
namespace {

// Two series in one file: $S is the step, and the losses are 2.5 and 7.5.
struct TwoSeries {
  std::string head;
  std::string first;
  std::string second;
  std::string picks_second;
};

std::vector<TwoSeries> forms() {
  return {
      {"run_name,tokens,loss\n", "base,$S00,2.5\n", "big batch,$S00,7.5\n", "run_name=big batch"},
      {"model,loss\n", "small,2.5\n", "wide,7.5\n", "model=wide"},
      {"step;loss;Seed\n", "$S;2,5;1\n", "$S;7,5;2\n", "Seed=2"},
      {"rank,step,loss\n", "0,$S,2.5\n", "1,$S,7.5\n", "rank=1"},
      {"step,lr,loss\n", "$S,1e-3,2.5\n", "$S,1e-2,7.5\n", "lr=0.01"},
      {"width,samples,loss\n", "64,$S,2.5\n", "128,$S,7.5\n", "width=128"},
      {"epoch,sweep,loss\n", "$S,x,2.5\n", "$S,y,7.5\n", "sweep=y"},
      {"who,step,tag,value\n", "a,$S,loss,2.5\n", "b,$S,loss,7.5\n", "who=b"},
      {"", "{\"run\": \"a\", \"loss\": 2.5}\n", "{\"run\": \"b\", \"loss\": 7.5}\n", "run=b"},
      {"", "{\"hp\": {\"wd\": 0}, \"step\": $S, \"loss\": 2.5}\n",
       "{\"hp\": {\"wd\": 0.1}, \"step\": $S, \"loss\": 7.5}\n", "hp/wd=0.1"},
      {"", "{\"step\": $S, \"loss\": 2.5, \"lr\": 1}\n",
       "{\"step\": $S, \"loss\": 7.5, \"acc\": 1}\n", "line=step loss acc"},
      {"", "[rank0]:step $S loss 2.5\n", "[rank1]:step $S loss 7.5\n", "rank=1"},
      {"", "[rank0]:{'loss': 2.5}\n", "[rank1]:{'loss': 7.5}\n", "rank=1"},
      {"", "Rank 0 | step $S | loss 2.5\n", "Rank 1 | step $S | loss 7.5\n", "rank=1"},
      {"", "0: step $S loss 2.5\n", "1: step $S loss 7.5\n", "rank=1"},
      {"", "[GPU0] step $S loss 2.5\n", "[GPU1] step $S loss 7.5\n", "rank=1"},
      {"", "[1,0]<stdout>:step $S loss 2.5\n", "[1,1]<stdout>:step $S loss 7.5\n", "rank=1"},
      {"", "12:00:$S actor step $S loss 2.5\n", "12:00:$S critic step $S loss 7.5\n",
       "line=critic step loss"},
      {"", "step $S run=a loss 2.5\n", "step $S run=b loss 7.5\n", "run=b"},
      {"", "step $S loss 2.5 lr 0.1\n", "step $S loss 7.5 acc 0.1\n", "line=step loss acc"},
      {"", "step $S | G | loss 2.5\n", "step $S | D | loss 7.5\n", "line=step D loss"},
      {"", "step $S loss 2.5\n", "iter $S loss 7.5\n", "line=iter loss"},
      {"", "step $S loss 2.5\n", "[$S/9999] loss 7.5\n", "line=loss"},
  };
}

std::string losses_in(const std::string& rows) {
  const auto count = [&](const std::string& loss) {
    return std::to_string((rows.size() - replaced(rows, loss, "").size()) / loss.size());
  };
  return count(",2.5,") + " and " + count(",7.5,");
}

void check_that_it_asks(const std::string& text, const std::string& choice, int rows) {
  const Outcome outcome = read_bytes(text);
  BOOST_TEST(says(outcome.error, "\n  \"" + choice + '"'));
  BOOST_TEST(losses_in(outcome.rows).ends_with(" and 0"));
  BOOST_TEST(losses_in(rows_of(text, {.where = {choice}})) == "0 and " + std::to_string(rows));
}

}  // namespace

BOOST_AUTO_TEST_SUITE(series)

BOOST_AUTO_TEST_CASE(two_series_are_listed_and_one_can_be_picked) {
  for (const auto& [head, first, second, choice] : forms()) {
    BOOST_TEST_CONTEXT(second) {
      const std::string both = first + second;
      check_that_it_asks(head + stepped(both, 1, 20), choice, 20);
      const std::string text = head + stepped(first, 1, 30);
      check_that_it_asks(text + stepped(second, 1, 20), choice, 20);
    }
  }
}

BOOST_AUTO_TEST_CASE(series_that_begin_after_the_columns_were_chosen_are_all_listed) {
  for (const std::string column : {"run", "lr"}) {
    const std::string text = column + ",step,loss\n" + stepped("1,$S,2.5\n", 1, 2100) +
                             stepped("2,$S,7.5\n", 1, 20) + stepped("3,$S,7.5\n", 1, 10);
    check_that_it_asks(text, column + "=3", 10);
  }
}

BOOST_AUTO_TEST_CASE(lines_that_take_turns_need_no_step_and_no_name_for_the_rank) {
  check_that_it_asks(repeated("actor: loss 2.5\ncritic: loss 7.5\n", 9), "line=critic loss", 9);
  const std::string ranks = stepped("[0] step $S loss 2.5\n[1] step $S loss 7.5\n", 1, 9);
  check_that_it_asks(ranks, "outer=1", 9);
}

BOOST_AUTO_TEST_CASE(runs_may_count_at_different_paces) {
  const std::string text = stepped("8,$S,2.5\n", 1, 30) + stepped("80,$S0,7.5\n", 1, 30);
  check_that_it_asks("batch_size,samples,loss\n" + text, "batch_size=80", 30);
}

BOOST_AUTO_TEST_CASE(a_heading_names_the_run_below_it) {
  const auto runs = [](const std::string& first, const std::string& second,
                       const std::string& row) {
    return first + stepped(replaced(row, "$L", "2.5"), 1, 9) + second +
           stepped(replaced(row, "$L", "7.5"), 1, 9);
  };
  check_that_it_asks(runs("Fold 1/2\n", "Fold 2/2\n", "step $S loss $L\n"), "fold=2", 9);
  check_that_it_asks(runs("== Run: a ==\n", "== Run: b ==\n", "\r 5%|#| $S/9 [loss=$L]\n"), "Run=b",
                     9);
  check_that_it_asks(runs("{\"run\": \"a\"}\n", "{\"run\": \"b\"}\n", "{\"loss\": $L}\n"), "run=b",
                     9);
}

BOOST_AUTO_TEST_CASE(a_sweep_is_narrowed_one_name_at_a_time) {
  std::string text = "lr,batch_size,step,loss\n";
  for (const char* run : {"1,8,$S,2.5\n", "1,16,$S,2.5\n", "2,8,$S,7.5\n", "2,16,$S,2.5\n"}) {
    text += stepped(run, 1, 9);
  }
  BOOST_TEST(says(rows_of(text), "\"lr=2\""));
  BOOST_TEST(says(rows_of(text, {.where = {"lr=2"}}), "\"batch_size=8\""));
  BOOST_TEST(losses_in(rows_of(text, {.where = {"lr=2.0", "batch_size=8"}})) == "0 and 9");
  BOOST_TEST(losses_in(rows_of(text, {.where = {"all"}})) == "27 and 9");
}

BOOST_AUTO_TEST_CASE(a_choice_that_picks_nothing_is_explained) {
  const std::string text = "run,step,loss\na,1,2.5\nb,1,7.5\n";
  BOOST_TEST(says(rows_of(text, {.where = {"run=c"}}), "no row has \"run=c\""));
  BOOST_TEST(says(rows_of(text, {.where = {"job=a"}}), "no row has \"job=a\""));
  BOOST_TEST(says(rows_of(text, {.where = {"a"}}), "--where takes NAME=VALUE"));
}

BOOST_AUTO_TEST_CASE(a_picked_series_keeps_its_other_values) {
  BOOST_TEST(rows_of(stepped("[rank0] step $S loss 2.5\n[rank0] step $S grad_norm 1\n"
                             "[rank1] step $S loss 7.5\n[rank1] step $S grad_norm 3\n",
                             1, 2),
                     {.where = {"rank=1"}}) == "1,7.5,3 2,7.5,3");
  BOOST_TEST(rows_of("step 1 loss 2.5 (+0.1z) lr 1\nstep 2 loss nan (+nanz) lr 1\n",
                     {.where = {"line=step loss lr"}}) == "1,2.5, 2,nan,");
  BOOST_TEST(rows_of("run,split,step,loss\na,val,1,2.5\nb,val,1,7.5\n",
                     {.loss = "val loss", .where = {"run=b"}}) == "1,7.5,");
}

BOOST_AUTO_TEST_CASE(lines_that_repeat_the_same_losses_give_one_series) {
  const std::string expected = stepped(" $S,$S.25,1.5", 1, 12).substr(1);
  const std::string full = "[rank7]: iteration $S/ 90 | lm loss: $S.25E+00 | grad norm: 1.5 |\n";
  for (const std::string& echo : {std::string("[rank0]:steps: $S loss: $S.2501 time: 3\n"),
                                  std::string("[rank0]: iteration $S/ 90 | lm loss: $S.25\n"),
                                  replaced(full, "rank7", "rank0"), full}) {
    BOOST_TEST(rows_of(stepped(echo + full, 1, 12)) == expected, echo);
    if (echo == full) continue;
    BOOST_TEST(
        rows_of(stepped(full, 1, 4) + stepped(echo, 1, 12) + stepped(full, 5, 12)) == expected,
        echo);
  }
}

BOOST_AUTO_TEST_CASE(lines_with_losses_of_different_names_are_listed) {
  const std::string text = stepped("step $S loss 2.5\nstep $S lm loss 7.5 grad norm 3\n", 1, 3);
  BOOST_TEST(says(rows_of(text), "--loss NAME:\n  \"loss\"\n  \"lm loss\""));
  BOOST_TEST(rows_of(text, {.loss = "loss"}) == "1,2.5, 2,2.5, 3,2.5,");
  BOOST_TEST(rows_of("step 1 lm loss 7.5 loss 2.5\n") == "1,2.5,");
}

BOOST_AUTO_TEST_CASE(one_run_is_not_taken_for_several) {
  const auto is_one = [](const std::string& text, const std::string& losses) {
    BOOST_TEST(losses_in(rows_of(text)) == losses, text.substr(0, 80) << read_bytes(text).error);
  };
  is_one("host,step,loss\n" + stepped("a,$S,2.5\n", 1, 60) + stepped("b,$S,7.5\n", 50, 59),
         "60 and 10");
  is_one("host,step,loss\n" + stepped("a,$S,2.5\n", 1, 2100) + stepped("b,$S,7.5\n", 2000, 2009),
         "2100 and 10");
  is_one("step,task,loss\n" + stepped("$S0,qa,2.5\n$S5,sum,7.5\n", 1, 20), "20 and 20");
  is_one("epoch,batch,lr,loss\n" + stepped("0,$S,1,2.5\n", 0, 9) + stepped("1,$S,0.1,7.5\n", 0, 9),
         "10 and 10");
  is_one("epoch,acc,loss\n" + stepped("$S,0.5,2.5\n$S,1,2.5\n$S,1,7.5\n$S,0.5,7.5\n", 1, 20),
         "40 and 40");
  is_one("epoch,phase,loss\n0,warm,2.5\n" + stepped("$S,main,7.5\n$S,main,7.5\n", 0, 9),
         "1 and 20");
  is_one(stepped("2025-01-02 step $S loss 2.5\n", 1, 20) +
             stepped("2025-01-03 step $S loss 7.5\n", 1, 20),
         "20 and 20");
  is_one(stepped("step $S0 loss 2.5\nstep $S5 loss 7.5 mfu 3\n", 1, 20), "20 and 20");
}

BOOST_AUTO_TEST_CASE(event_files_that_were_written_side_by_side_are_several_series) {
  // In the long run, the second file begins after the columns have been chosen.
  for (const int steps : {30, 2500}) {
    const ScratchFolder folder;
    const auto losses_of = [&](const std::string& where) {
      return losses_in(read_path(folder.path(), {.where = {where}}).rows);
    };
    const std::string choices = ":\n  \"writer=tfevents.1.a\"\n  \"writer=tfevents.1.b\"";
    write_file(folder / "tfevents.1.a", event_file(1, steps, 2.5, 0));
    write_file(folder / "tfevents.1.b", event_file(1, steps, 7.5, 0));
    BOOST_TEST(says(read_path(folder.path()).error, choices));
    BOOST_TEST(losses_of("writer=tfevents.1.b") == "0 and " + std::to_string(steps));

    // Both ranks are resumed, and each takes up one of the two series.
    write_file(folder / "tfevents.2.a", event_file(steps - 4, steps + 5, 2.5, 1e4));
    write_file(folder / "tfevents.2.b", event_file(steps - 4, steps + 5, 7.5, 1e4));
    BOOST_TEST(read_path(folder.path()).error.ends_with(choices));
    BOOST_TEST(losses_of("writer=tfevents.1.a") == std::to_string(steps + 10) + " and 0");
    BOOST_TEST(losses_of("writer=tfevents.1.b") == "0 and " + std::to_string(steps + 10));
  }
}

BOOST_AUTO_TEST_CASE(a_second_writer_of_other_values_makes_no_second_series) {
  const ScratchFolder folder;
  write_file(folder / "tfevents.1", event_file(1, 30, 0.5, 0, "accuracy"));
  write_file(folder / "tfevents.2", event_file(1, 30, 2.5, 0));
  write_file(folder / "tfevents.3", event_file(21, 60, 7.5, 100));
  BOOST_TEST(losses_in(read_path(folder.path()).rows) == "30 and 40");
}

BOOST_AUTO_TEST_CASE(what_may_be_several_series_is_pointed_out) {
  const Outcome resumed = read_bytes("run,step,loss\na,1,2.5\nb,2,7.5\n");
  BOOST_TEST(resumed.rows == "1,2.5, 2,7.5,");
  BOOST_TEST(says(resumed.notes, "\"run\" changes while the steps go on"));
  BOOST_TEST(says(read_bytes(stepped("step $S loss 2.5\nstep $S loss 7.5\n", 1, 20)).notes,
                  "several losses"));
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
