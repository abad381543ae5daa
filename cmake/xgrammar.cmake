# xgrammar, from the source that scripts/setup unpacks, and the C++ half of the grammar module.
# Its own CMakeLists.txt is not used: that builds Python bindings, with -O3, LTO and -Werror.
set(xgrammar_root ${PROJECT_SOURCE_DIR}/.deps/xgrammar)
if(NOT EXISTS ${xgrammar_root}/stamp)
  message(FATAL_ERROR "The build needs xgrammar's source in .deps/xgrammar. `scripts/setup build` downloads it.")
endif()
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_C_COMPILER_LAUNCHER})
endif()
enable_language(CXX)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")

# A JSON string with a minLength or maxLength would take raw control characters, which is not JSON, and no
# escapes. Counting escapes makes masks a hundred times slower, so only a string without a maxLength gets them,
# after its first minLength characters.
set(wrong [[{'\r', '\r'}, {'\n', '\n'}}, true);
      int32_t body]])
set(right [[{0, 0x1f}}, true);
      if (spec.max_length == -1)
        return Sequence({ByteString("\""),
                         Repeat(rule_name + "_characters", character, spec.min_length, spec.min_length),
                         RuleRef(kBasicStringSub)});
      int32_t body]])

function(replace_in_text old new)
  string(REPLACE "${old}" "${new}" changed "${text}")
  if(changed STREQUAL text)
    message(FATAL_ERROR "xgrammar has changed: check whether it still needs this replaced: ${old}")
  endif()
  set(text "${changed}" PARENT_SCOPE)
endfunction()

# The build takes changed copies: with that correction, and with threads and loops that keep to an allowance.
file(GLOB originals CONFIGURE_DEPENDS
  ${xgrammar_root}/cpp/*.cc ${xgrammar_root}/cpp/converter_ext/*.cc ${xgrammar_root}/cpp/support/*.cc)
foreach(original ${originals})
  cmake_path(GET original FILENAME name)
  cmake_path(GET original PARENT_PATH folder)
  file(READ ${original} text)
  if(name STREQUAL json_schema_converter.cc)
    replace_in_text("${wrong}" "${right}")
  elseif(name STREQUAL grammar_compiler.cc)
    replace_in_text("std::optional<ThreadPool>" "std::optional<SpendingPool>")
  endif()
  if(NOT name STREQUAL earley_parser.cc) # its loops are the hottest, and it allocates often enough
    string(REGEX REPLACE "\n +(for|while) \\([^{}]*\\) {" "\\0 count_work(1);" text "${text}")
  endif()
  file(RELATIVE_PATH path ${xgrammar_root}/cpp ${original})
  set(copy ${PROJECT_BINARY_DIR}/xgrammar/${path})
  file(WRITE ${copy}.new "#include \"grammar/allowance.h\"\n${text}")
  configure_file(${copy}.new ${copy} COPYONLY)
  set_source_files_properties(${copy} PROPERTIES INCLUDE_DIRECTORIES ${folder})
  list(APPEND xgrammar_sources ${copy})
endforeach()

add_library(xgrammar STATIC ${xgrammar_sources})
target_compile_features(xgrammar PUBLIC cxx_std_17)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_root}/include ${xgrammar_root}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_root}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -w)

# Only the code that walks the vocabulary is worth the time that -O2 takes to build.
list(FILTER xgrammar_sources EXCLUDE REGEX "/(earley_parser|grammar_compiler|grammar_matcher)\\.cc$")
set_source_files_properties(${xgrammar_sources} PROPERTIES COMPILE_OPTIONS -O1)

target_sources(grammar PRIVATE src/grammar/allowance.cc src/grammar/grammar.cc src/grammar/matcher.cc)
target_link_options(grammar INTERFACE -Wl,--wrap=_Znwm,--wrap=_ZdlPv,--wrap=_ZdlPvm,--undefined=__wrap__Znwm)
# The build with ASan leaves xgrammar as it is, so it takes the library of an ordinary build.
set(NIBBLE_XGRAMMAR xgrammar CACHE STRING "The libxgrammar.a of another build")
target_link_libraries(grammar PRIVATE ${NIBBLE_XGRAMMAR})
target_compile_features(grammar PRIVATE cxx_std_17)
target_include_directories(grammar SYSTEM PRIVATE $<TARGET_PROPERTY:xgrammar,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_options(grammar PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${NIBBLE_WERROR}>:-Werror>>")
