#include <random>

#include "logs/reading.hpp"

namespace spikeguard::logs::test {
BOOST_AUTO_TEST_SUITE(columns)

namespace {

// The column that is taken as the loss from a table with this header.
std::string loss_among(const std::string& header) {
  std::string text = "step," + header;
  for (int step = 1; step <= 3; ++step) {
    text += "\n" + std::to_string(step);
    for (int i = 0; i <= std::ranges::count(header, ','); ++i) text += "," + std::to_string(i + .5);
  }
  const Outcome outcome = read_bytes(text + "\n");
  return outcome.error.empty() ? outcome.columns.loss : outcome.error;
}

}  // namespace

BOOST_AUTO_TEST_CASE(the_training_loss_is_told_from_its_neighbours) {
  BOOST_TEST(loss_among("val_loss,loss_scale,loss,best_loss") == "loss");
  BOOST_TEST(loss_among("Loss/test,Loss/train") == "Loss/train");
  BOOST_TEST(loss_among("loss_bbox,loss_cls,total_loss") == "total_loss");
  BOOST_TEST(loss_among("z_loss,lm loss,lm loss validation") == "lm loss");
  BOOST_TEST(loss_among("epoch_loss,batch_loss") == "batch_loss");
  BOOST_TEST(loss_among("trainLoss,validLoss") == "trainLoss");
  BOOST_TEST(loss_among("info/learner/vf_loss,info/learner/total_loss") ==
             "info/learner/total_loss");
  BOOST_TEST(loss_among("test-run - train/loss") == "test-run - train/loss");
  BOOST_TEST(loss_among("Wall time,Value") == "Value");
}

BOOST_AUTO_TEST_CASE(an_open_choice_is_left_to_the_user) {
  const std::string gan = "step,gen_loss,disc_loss\n1,2.5,3.5\n";
  BOOST_TEST(says(rows_of(gan), "--loss NAME:\n  \"gen_loss\"\n  \"disc_loss\""));
  BOOST_TEST(rows_of(gan, {.loss = "disc_loss"}) == "1,3.5,");
  BOOST_TEST(rows_of(gan, {.loss = "Disc Loss"}) == "1,3.5,");
  BOOST_TEST(says(rows_of(gan, {.loss = "dics"}), "--loss \"dics\" has no values in it"));
  BOOST_TEST(says(loss_among("a - loss,b - loss"), "several columns"));
  BOOST_TEST(says(loss_among("loss,loss"), "several columns"));
  BOOST_TEST(says(loss_among("val_loss,accuracy"), "no training loss"));
  BOOST_TEST(says(loss_among("energy,grad_norm"), "no training loss"));
  BOOST_TEST(rows_of("step,grad_norm\n1,2.5\n") == "1,,2.5");
  BOOST_TEST(rows_of("step,loss,train_loss\n1,2.5,2.5\n") == "1,2.5,");
}

BOOST_AUTO_TEST_CASE(a_run_that_begins_late_in_an_export_is_still_offered) {
  const std::string text = "Step,a - loss,b - loss\n" + repeated("1,2.5,\n", 2500) + "2,,3.5\n";
  BOOST_TEST(says(rows_of(text), "several columns"));
}

BOOST_AUTO_TEST_CASE(a_gradient_norm_that_begins_late_is_pointed_out) {
  const std::string text = repeated("{\"loss\": 2}\n", 2100) + "{\"loss\": 3, \"grad_norm\": 4}\n";
  BOOST_TEST(says(read_bytes(text).notes, "\"grad_norm\" begins too late"));
  BOOST_TEST(rows_of(text, {.grad_norm = "grad_norm"}).ends_with(" 2100,3,4"));
}

BOOST_AUTO_TEST_CASE(the_choice_is_announced_and_can_be_overruled) {
  const std::string text = "iter,tokens,loss,gnorm,param_norm,lr\n7,64,2.5,1.5,90,0.25\n";
  BOOST_TEST(says(read_bytes(text).notes,
                  "as a table: loss \"loss\", gradient norm \"gnorm\", step \"iter\""));
  BOOST_TEST(rows_of(text, {.grad_norm = "none", .step = "tokens", .signals = {"lr"}}) ==
             "64,2.5,,0.25");
  BOOST_TEST(rows_of(text, {.loss = "none", .step = "none"}) == "0,,1.5");
  BOOST_TEST(says(rows_of(text, {.format = "xml"}), "--format must be one of csv,"));
  BOOST_TEST(says(rows_of(text, {.format = "json"}), "not valid JSON"));
}

BOOST_AUTO_TEST_CASE(rival_gradient_norms_are_not_guessed) {
  const Outcome outcome = read_bytes("loss,a/grad_norm,b/grad_norm\n2.5,1,2\n");
  BOOST_TEST(outcome.rows == "0,2.5,");
  BOOST_TEST(says(outcome.notes, "--grad-norm NAME"));
}

BOOST_AUTO_TEST_CASE(steps_that_go_backwards_are_restarts) {
  BOOST_TEST(steps_of("step,loss\n1,3\n2,3\n3,3\n2,9\n3,3\n3,3\n") == "1 2 3 !2 3 3");
  BOOST_TEST(says(read_bytes("step,loss\n4,1\n3,2\n2,3\n1,4\n").notes, "Sort the rows"));
}

BOOST_AUTO_TEST_CASE(a_new_epoch_is_no_restart) {
  BOOST_TEST(steps_of("epoch,batch,loss\n0,0,3\n0,1,3\n1,0,3\n1,1,3\n2,0,3\n") == "0 1 2 3 4");
  BOOST_TEST(steps_of("round,step,loss\n1,1,3\n1,2,3\n2,1,3\n2,2,3\n") == "1 2 3 4");
}

BOOST_AUTO_TEST_CASE(a_lagging_rank_is_a_series_of_its_own) {
  const std::string text = "rank,step,loss\n0,1,3\n0,2,3\n1,1,3\n1,2,3\n0,3,3\n";
  BOOST_TEST(says(rows_of(text), "\"rank=0\"\n  \"rank=1\""));
  BOOST_TEST(steps_of(text, {.where = {"rank=0"}}) == "1 2 3");
}

BOOST_AUTO_TEST_CASE(a_mean_that_starts_anew_in_each_epoch_is_pointed_out) {
  for (const int batches : {30, 200}) {
    std::mt19937 draw(1);
    std::string means = "epoch,batch,loss\n";
    std::string losses = means;
    for (int epoch = 0; epoch < 6; ++epoch) {
      double sum = 0;
      for (int batch = 1; batch <= batches; ++batch) {
        const double loss = 1 + static_cast<double>(draw() % 1000) / 1000;
        sum += loss;
        const std::string place = std::to_string(epoch) + "," + std::to_string(batch) + ",";
        means += place + std::to_string(sum / batch) + "\n";
        losses += place + std::to_string(epoch == 1 && batch == 2 ? 50 : loss) + "\n";
      }
    }
    BOOST_TEST(says(read_bytes(means).notes, "running mean"));
    BOOST_TEST(!says(read_bytes(losses).notes, "Warning"));
  }
  // A run that begins again falls fast too.
  const std::string runs =
      stepped("9,$S,0.$S\n", 90, 99) + "0,0,99\n" + stepped("1,$S,$S0\n", 1, 9);
  BOOST_TEST(!says(read_bytes("epoch,step,loss\n" + runs).notes, "Warning"));
}

BOOST_AUTO_TEST_CASE(a_step_has_to_behave_like_one) {
  BOOST_TEST(steps_of("epoch,loss\n0.1,3\n0.2,3\n") == "0 1");
  BOOST_TEST(steps_of("total_steps,current_steps,loss\n90,10,3\n90,20,3\n") == "10 20");
  BOOST_TEST(steps_of("train/n_updates,time/total_timesteps,loss\n1,64,3\n2,128,3\n") == "64 128");
}

BOOST_AUTO_TEST_CASE(spikeguards_own_log_gives_batches_signals_and_ranks) {
  const std::string text =
      "batch,step,loss,loss_limit,lr,kl,kl_limit,loss/rank0,loss/rank1,events,spikeguard_format\n"
      "4,4,2.5,3,0.1,0.5,0.9,2,3,,1\n"
      "5,,nan,3,0.1,,,2,nan,\"non_finite loss, skip\",\n";
  const ScratchFolder run;
  write_file(run / "metrics.csv", text);
  LogReader reader(run.path(), {});
  BOOST_TEST(reader.columns().own_log);
  BOOST_TEST(reader.columns().signals == std::vector<std::string>{"kl"});
  Row row;
  BOOST_REQUIRE(reader.next(row));
  BOOST_REQUIRE(row.ranks.size() == 2U);
  BOOST_TEST(row.ranks[1].loss.value_or(0) == 3);
  BOOST_TEST(rows_of(text) == "4,2.5,,0.5 5,nan,,");
  BOOST_TEST(says(rows_of(replaced(text, ",,1\n", ",,2\n")), "format version 2"));
}

BOOST_AUTO_TEST_CASE(spikeguards_own_log_is_known_in_another_letter_case) {
  BOOST_TEST(rows_of("BATCH,STEP,LOSS,EVENTS,SPIKEGUARD_FORMAT\n7,5,2.5,,1\n") == "7,2.5,");
  BOOST_TEST(rows_of("Batch,Step,Loss,Grad Norm,Spikeguard Format\n7,5,2.5,1,1\n") == "7,2.5,1");
}

BOOST_AUTO_TEST_CASE(a_row_takes_its_step_from_any_of_its_records) {
  BOOST_TEST(rows_of("step,tag,value\n,loss,3\n10,gnorm,1\n20,loss,2\n30,loss,1\n") ==
             "10,3,1 20,2, 30,1,");
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
