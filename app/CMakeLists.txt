find_package(PkgConfig REQUIRED)
# PCRE2 knows the White_Space property from 10.40, and libcurl takes protocols by name from 7.85.
pkg_check_modules(IO_LIBRARIES REQUIRED IMPORTED_TARGET RapidJSON libpcre2-8>=10.40 libutf8proc libcurl>=7.85
                  libcrypto zlib libzstd>=1.4)

include(${PROJECT_SOURCE_DIR}/cmake/FieldTable.cmake)
add_library(ringspan_io STATIC
  io/boundaries.c io/catalog.c io/corpus.c io/data_folder.c io/draft.c io/durable.c io/fields.c io/file.c
  io/id_records.c io/json.c io/json_text.cpp io/bytes.c io/loss_masks.c io/megatron.c
  io/megatron_write.c io/message.c io/model_description.c io/model_files.c io/model_folder.c
  io/model_location.c io/model_update.c io/prose.c io/reader.c io/records.c io/reward_groups.c io/rollouts.c io/safetensors.c
  io/safetensors_write.c io/spool.c io/stream.c io/system_memory.c io/text.c io/timeline.c io/walk.c
  io/hub/blob.c io/hub/cache.c io/hub/client.c io/hub/hub.c io/hub/settings.c
  io/tokenizer/added_tokens.c io/tokenizer/auto_tokenizer.c io/tokenizer/auto_tokens.c io/tokenizer/bpe.c
  io/tokenizer/cut.c io/tokenizer/nfc.c io/tokenizer/pattern.c io/tokenizer/rewrite.c io/tokenizer/split.c
  io/tokenizer/step.c io/tokenizer/template.c io/tokenizer/tokenizer.c)
target_include_directories(ringspan_io PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ringspan_io PUBLIC ringspan_static ringspan_base_headers PkgConfig::IO_LIBRARIES)

ringspan_compile_for_each_isa(ringspan_layers model/layers_simd.c ringspan_base_headers layers)
foreach(isa IN LISTS RINGSPAN_ISAS)
  target_include_directories(ringspan_layers_${isa} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
endforeach()

add_library(ringspan_trainer STATIC ${layers}
  model/adapted_tensor.c model/adapter.c model/adapter_config.c
  model/activations.c model/architectures.c model/config.c model/decoder.c model/first_weights.c model/layer.c
  model/layers.c model/parameters.c model/rope.c model/rope_change.c model/settings.c model/sharded_model.c
  model/slices.c cli/arguments.c
  launch/launch.c launch/stop.c launch/threads.c launch/watchdog.c
  rows/inventory.c rows/row_content.c rows/rows.c
  train/checkpoint_folder.c train/checksums.c train/evaluation.c train/learner.c train/log.c train/loop.c
  train/memory.c train/optimizer.c train/outputs.c train/rounds.c train/row_loss.c train/row_runner.c
  train/rewind.c train/saving.c train/sharding.c train/source_model.c train/stop_tokens.c
  score/perplexity.c score/printing.c score/scoring.c)
target_link_libraries(ringspan_trainer PUBLIC ringspan_io)
if(MPI_C_FOUND)
  target_sources(ringspan_trainer PRIVATE launch/processes.c)
  target_link_libraries(ringspan_trainer PRIVATE ringspan_mpi)
else()
  target_sources(ringspan_trainer PRIVATE launch/processes_absent.c)
endif()

add_executable(ringspan_program cli/inputs.c cli/main.c cli/options.c cli/plan.c cli/plan_picture.c
               cli/plan_tables.c cli/run_folder.c cli/score.c cli/settings.c cli/tokenize.c cli/train.c
               cli/train_data.c cli/verify.c)
set_target_properties(ringspan_program PROPERTIES OUTPUT_NAME ringspan)
target_link_libraries(ringspan_program PRIVATE ringspan_trainer)
