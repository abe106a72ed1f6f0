#include "logs/reading.hpp"

namespace spikeguard::logs::test {
namespace {

// $S, $L and $G stand for the step, the loss and the gradient norm.
struct Trainer {
  std::string name;
  std::string each_step;
  std::string now_and_then;
  std::string at_the_end;
};

std::vector<Trainer> trainers() {
  return {
      {"Megatron",
       " [2025-01-02 03:04:05] iteration  $S/  500 | elapsed time per iteration (ms): 19.5 | "
       "global "
       "batch size: 64 | lm loss: $LE+00 | load_balancing_loss: 1.1E+00 | loss scale: 1.0 | grad "
       "norm: $G | params norm: 300.1 | number of nan iterations:   0 |\n",
       " validation loss at iteration $S | lm loss value: 9.1E+00 | lm loss PPL: 7.0E+00 |\n",
       " validation loss at the end of training for test data | lm loss value: 9.2E+00 |\n"},
      {"nanoGPT", "iter $S: loss $L, time 197.52ms, mfu -100.00%\n",
       "step $S: train loss 9.4, val loss 9.6\n"},
      {"build-nanogpt", "$S train $L\n$S norm $G\n", "$S val 9.1\n$S hella 0.25\n"},
      {"llama2.c", "$S | loss $L | lr 1.0e-05 | 120.5ms\n",
       "step $S: train loss 9.4, val loss 9.6\n"},
      {"llm.c", "s:$S trl:$L lr:0.0001 norm:$G\n", "s:$S tel:9.5\ns:$S eval:0.25\n"},
      {"modded-nanogpt", "step:$S/200 train_loss:$L train_time:100ms step_avg:nanms\n",
       "step:$S/200 val_loss:9.1\n", "    train_loss = 0.0\n  norm = 1.0\n"},
      {"torchtitan",
       "[rank0]:2025-01-02 03:04:05,123 - root - INFO - \x1b[31mstep: $S  \x1b[32mloss:  $L  "
       "\x1b[38;2;180;60;0mgrad_norm:  $G  \x1b[33mmemory: 50.1GiB(52.7%)  tps: 5,123\x1b[39m\n",
       "2025-01-02 03:04:05,123 - root - INFO - validate step: $S  loss:  9.1\n"},
      {"OLMo",
       "INFO\t[step=$S/900,epoch=0]\n    optim/total_grad_norm=$G\n    train/CrossEntropyLoss=$L\n"
       "    train/ZLoss=0.01\n",
       "INFO c4\n    eval/c4/CrossEntropyLoss=9.1\n"},
      {"NeMo",
       "0: Training epoch 0, iteration $S/99 | global_step: $S | reduced_train_loss: $L | "
       "val_loss: 9.8\n"},
      {"fairseq", "INFO | train_inner | epoch 001: $S / 282 loss=$L, num_updates=$S, gnorm=$G\n",
       "INFO | valid | epoch 001 | loss 9.1 | num_updates $S | best_loss 9.1\n"
       "INFO | train | epoch 001 | loss 9.5 | num_updates $S | gnorm 9.9\n"},
      {"LitGPT",
       "Epoch 1 | iter $S step $S | loss train: $L, val: n/a | iter time: 3.1 ms (step)\n",
       "iter $S: val loss 9.1\n", "Final evaluation | loss: 9.1\n"},
      {"MMEngine", "01/02 03:04:05 - INFO - Epoch(train) [1][ $S/730]  grad_norm: $G  loss: $L\n",
       "01/02 03:04:05 - INFO - Epoch(val) [1][ 50/100]  loss: 9.1\n"},
      {"PyTorch's examples", "Epoch: [0][  $S/505]\tTime  0.3 ( 0.4)\tLoss $Le+00 (9.1e+00)\n",
       "Test: [ 0/196]\tLoss 9.1e+00 (9.1e+00)\nEpoch 0 loss: 9.1\n"},
      {"Keras", "Epoch $S/200\n469/469 [======] - 2s 4ms/step - loss: $L - val_loss: 9.1\n"},
      {"Lightning's bar",
       "\rEpoch 0:  1%|▏ | $S/900 [00:10<01:10, 12.0it/s, v_num=0, train_loss=9.1]"
       "\rEpoch 0:  1%|▏ | $S/900 [00:10<01:10, 12.0it/s, v_num=0, train_loss=$L]"},
      {"a bar beside lines",
       "\r 1%|▏ | $S/900 [00:10<01:10, 12.0it/s, loss=9.1]step $S loss tensor([$L], "
       "device='cpu')\n"},
      {"Stable-Baselines3",
       "----------\n| time/  |   |\n|    total_timesteps | $S |\n| train/  |   |\n"
       "|    loss   | $L |\n|    value_loss   | 9.1 |\n----------\n"},
      {"Estimator", "INFO:tensorflow:loss = $L, step = $S (0.3 sec)\n",
       "INFO:tensorflow:Saving dict for global step $S: global_step = $S, loss = 9.1\n"},
      {"phases", "step $S | val: n/a | eval_acc 0.5 | loss $L\n",
       "[eval] step $S | loss 9.1\nVal step $S Loss: 9.1\nstep $S | loss 9.1 (val)\n"},
      {"Darknet",
       " $S: $L, 9.1 avg loss, 0.001000 rate, 3.1 seconds, 192000 images\nLoaded: 0.1 seconds\n"},
      {"older Darknet",
       "Region 82 Avg IOU: 0.3, Class: 0.5, .5R: -nan, count: 4\n$S: $L, 9.1 avg, 0.001 rate\n"},
      {"names after numbers", "step $S | $L loss | $G grad norm\n"},
      {"YOLO",
       "\n      Epoch    GPU_mem   box_loss  Instances       Size\n"
       "\r    $S/200      4.1G      $L         30        640: 100%|####| 2/2 [00:01<00:00,  "
       "3.3it/s]\n"
       "      Class     Images  Instances      Box(P      mAP50): 100%|####| 9/9 [00:05<00:00]\n"
       "        all        600        900      0.7      0.5\n"
       "          7        600        900      0.7      0.5\n"},
      {"lines that ran together", "step $S loss $L"},
  };
}

}  // namespace

BOOST_AUTO_TEST_SUITE(console)

BOOST_AUTO_TEST_CASE(one_rule_reads_many_trainers) {
  for (const Trainer& trainer : trainers()) {
    std::string text = "max_steps = 500\nloss_scale ....... 1.0\ntrain 5000\n";
    std::string expected;
    for (int i = 1; i <= 12; ++i) {
      const std::string step = std::to_string(10 * i);
      const std::string loss = std::to_string(30 - i) + ".5";
      const std::string norm = trainer.each_step.find("$G") == text.npos ? "" : step + ".25";
      const std::string lines = trainer.each_step + (i % 4 == 0 ? trainer.now_and_then : "");
      text += replaced(replaced(replaced(lines, "$S", step), "$L", loss), "$G", norm);
      expected.append(i > 1 ? " " : "").append(step).append(",").append(loss).append(",");
      expected += norm;
    }
    BOOST_TEST_CONTEXT(trainer.name) {
      BOOST_TEST(rows_of(text + trainer.at_the_end + "\n") == expected);
    }
  }
}

BOOST_AUTO_TEST_CASE(summaries_after_lines_without_a_step_are_left_out) {
  const Outcome outcome = read_bytes(repeated("{'loss': '2.5', 'learning_rate': '5e-05'}\n", 5) +
                                     "{'train_runtime': 1.5, 'train_loss': 9.1}\n"
                                     "  train_loss = 9.1\nwandb: loss 9.1\n");
  BOOST_TEST(outcome.rows == "0,2.5, 1,2.5, 2,2.5, 3,2.5, 4,2.5,");
  BOOST_TEST(says(outcome.notes, "such as line 8"));
}

BOOST_AUTO_TEST_CASE(a_later_stage_may_name_its_loss_differently) {
  const std::string text =
      "step 1 | loss: 3\nstep 2 | loss: 3\nstep 3 | loss: 3\n"
      "Step 0 | Validation loss: 9\nStep 0 | Training loss: 2\nStep 1 | Training loss: 2\n";
  BOOST_TEST(steps_of(text) == "1 2 3 !0 1");
  BOOST_TEST(says(read_bytes(text).notes, "from line 5, \"Training loss\" was taken as the loss"));
  BOOST_TEST(rows_of(text, {.loss = "loss"}) == "1,3, 2,3, 3,3,");
}

BOOST_AUTO_TEST_CASE(a_log_without_one_clear_loss_is_refused) {
  BOOST_TEST(says(rows_of("    loss = 0.0\n" + repeated("step:5/90 val_loss:3.5\n", 10)),
                  "no training loss"));
  BOOST_TEST(says(rows_of(repeated("[1/9] Loss_D: 1.5 Loss_G: 2.5\n", 5) + "[1/9] Loss_D: 1.5\n"),
                  "several columns"));
}

BOOST_AUTO_TEST_CASE(an_epoch_needs_no_name) {
  // $E stands for the epoch.
  for (const std::string line :
       {"Train: $E [ $S/3 ( 9%)]  Loss: 2.5 (3.0)\n", "[$E/9][$S/3] loss 2.5\n",
        "[$E,  $S] loss: 2.5\n", "12:00:01 INFO $E/9 step $S loss 2.5\n",
        "E $E | batch $S | loss 2.5\n", "Pass $E\nstep $S loss 2.5\n", "[$S/3] loss 2.5\n",
        "Batch $S/3, loss 2.5\n", "\r 9%|#| $S/3 [00:01<00:01, loss=2.5]"}) {
    std::string text;
    for (const char* epoch : {"0", "1", "2"}) text += stepped(replaced(line, "$E", epoch), 1, 3);
    BOOST_TEST(steps_of(text) == "1 2 3 4 5 6 7 8 9", line << " gives " << steps_of(text));
  }
  const std::string epoch = stepped("step $S loss 2.5\n", 1, 2);
  BOOST_TEST(steps_of(epoch + "Epoch 0 done\n" + epoch + "Epoch 1 done\n" + epoch) ==
             "1 2 3 4 5 6");
  BOOST_TEST(steps_of(repeated(stepped("[$S/90] loss 2.5\n", 1, 3), 2)) == "1 2 3 !1 2 3");
  BOOST_TEST(steps_of(repeated(stepped("Train: 0 [$S/3] loss 2.5\n", 1, 3), 2)) == "1 2 3 !1 2 3");
}

BOOST_AUTO_TEST_CASE(the_losses_of_layers_do_not_outvote_that_of_the_step) {
  for (const std::string name : {"loss", "total_loss"}) {
    const std::string layers =
        repeated("v3 Region 82 Avg (IOU: 0.3), count: 4, " + name + " = 9.1\n", 12);
    BOOST_TEST(rows_of(stepped(layers + " $S: 2.000000, 9.1 avg loss, 0.001 rate\n", 1, 3) +
                       " 4: -nan, -nan avg loss, 0.001 rate\n") == "1,2, 2,2, 3,2, 4,nan,");
  }
}

BOOST_AUTO_TEST_CASE(a_header_names_the_rows_below_it) {
  const std::string text =
      stepped("Epoch   box   total\nSaving a plot\n $S/9   2.5   nan: 100%|#| 2/2\n", 0, 1);
  BOOST_TEST(rows_of(text, {.loss = "total"}) == "0,nan, 1,nan,");
  const std::string expected = "1,2.5, 2,2.5, 3,2.5,";
  BOOST_TEST(rows_of(stepped("step  lr  loss\n$S  1  2.5\nimages  P  R\n300  1  9.5\n", 1, 3)) ==
             expected);
  BOOST_TEST(rows_of(stepped("| step | loss |\n|---|---|\n| $S | 2.5 |\nsaving\ndone\n", 1, 3)) ==
             expected);
}

BOOST_AUTO_TEST_CASE(commas_in_numbers) {
  BOOST_TEST(rows_of("step 1,000, loss 2,25, grad norm 1,004.5\n") == "1000,2.25,1004.5");
}

BOOST_AUTO_TEST_CASE(any_key_can_be_named) {
  BOOST_TEST(rows_of("step 1 energy=2.5 lr=0.5\nstep 2 energy=2 lr=0.25\n",
                     {.loss = "energy", .signals = {"lr"}}) == "1,2.5,,0.5 2,2,,0.25");
}

BOOST_AUTO_TEST_CASE(source_code_above_the_run_is_no_table) {
  const std::string code = repeated("import this\n", 397) + "f(a, b, c)\ng(x, 1, 2, y)\n";
  BOOST_TEST(rows_of(code + "h(x, 1, 2, y)\nstep:1/2 train_loss:2.5\n") == "1,2.5,");
}

BOOST_AUTO_TEST_SUITE_END()
}  // namespace spikeguard::logs::test
