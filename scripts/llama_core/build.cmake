# Replaces llama-cpp-python's libraries by llama.cpp's core: its tokeniser, chat templates and quantiser, which are all
# that the native engine calls. CMake reads this file after project(), and the package's own build is off.

set(upstream "${PROJECT_SOURCE_DIR}/vendor/llama.cpp")
set(ggml "${upstream}/ggml/src")
foreach(part MAJOR MINOR PATCH)
    file(STRINGS "${upstream}/ggml/CMakeLists.txt" line REGEX "^set\\(GGML_VERSION_${part} ")
    string(REGEX MATCH "[0-9]+" GGML_VERSION_${part} "${line}")
endforeach()
configure_file("${ggml}/ggml-version.h.in" ggml-version.h @ONLY)
configure_file("${upstream}/src/llama-version.h.in" llama-version.h @ONLY)

# Most of the time would go to parsing the same headers again, so files are compiled in groups.
function(add_group name level)
    list(TRANSFORM ARGN REPLACE ".+" "#include \"\\0\"\n" OUTPUT_VARIABLE lines)
    file(WRITE "${PROJECT_BINARY_DIR}/${name}" ${lines})
    target_sources(core PRIVATE "${PROJECT_BINARY_DIR}/${name}")
    set_source_files_properties("${PROJECT_BINARY_DIR}/${name}" PROPERTIES COMPILE_OPTIONS ${level})
endfunction()

add_library(core SHARED)
# The optimised groups come first: of a template that several hold, the linker keeps the first copy.
add_group(words.cpp -O3 unicode.cpp)
add_group(tokens.cpp -O2 llama-vocab.cpp llama-impl.cpp gguf.cpp)
add_group(blocks.c -O3 ggml-quants.c)
add_group(tensors.c -O1 ggml.c ggml-alloc.c)
add_group(models.cpp -O0 llama-model-loader.cpp "${CMAKE_CURRENT_LIST_DIR}/models_without_graphs.cpp"
    llama.cpp llama-quant.cpp llama-chat.cpp llama-arch.cpp llama-hparams.cpp llama-mmap.cpp)
add_group(others.cpp -O0 unicode-data.cpp
    ggml.cpp ggml-threading.cpp ggml-backend.cpp ggml-backend-meta.cpp ggml-backend-dl.cpp ggml-backend-reg.cpp)

find_package(Threads REQUIRED)
set_target_properties(core PROPERTIES OUTPUT_NAME llama C_STANDARD 11 CXX_STANDARD 17)
target_include_directories(core PRIVATE
    "${PROJECT_BINARY_DIR}" "${upstream}/src" "${upstream}/include" "${ggml}" "${upstream}/ggml/include")
target_compile_definitions(core PRIVATE _GNU_SOURCE _XOPEN_SOURCE=600)
# The linker drops what the exports do not reach, and fails if they reach a file that was left out.
target_compile_options(core PRIVATE -w -ffunction-sections -fdata-sections -fno-semantic-interposition)
target_link_options(core PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map" LINKER:--gc-sections LINKER:--no-undefined)
target_link_libraries(core PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
install(TARGETS core LIBRARY DESTINATION "${SKBUILD_PLATLIB_DIR}/llama_cpp/lib")
