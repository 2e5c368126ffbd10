#include "sass.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>
#include <sstream>

namespace foveal::compile_check {
namespace {

using Lines = std::set<int>;  // of instructions
using Edges = std::multimap<int, int>;

struct Code {
  std::vector<std::string> instructions;
  std::map<std::string, int> labels;
  Edges successors, predecessors;

  explicit Code(const std::string& listing) {
    const std::regex instruction(R"(/\*[0-9a-f]{4,}\*/ +(.*;))"), label(R"(\.L_x_\d+)");
    std::istringstream stream(listing);
    std::smatch match;
    for (std::string line; std::getline(stream, line);) {
      if (line.starts_with(".L_x_")) labels[line.substr(0, line.find(':'))] = instructions.size();
      if (std::regex_search(line, match, instruction)) instructions.push_back(match[1]);
    }

    // Before sm_90, ptxas may leave a loop by a CALL to a label.
    const std::regex branch(R"(\b(BR[AX]|CALL))"), always_leaves(R"(^(BRA `|BRX|EXIT|RET))");
    for (int i = 0; i < std::ssize(instructions); ++i) {
      const std::string& text = instructions[i];
      if (!std::regex_search(text, always_leaves)) connect(i, i + 1);
      if (!std::regex_search(text, branch)) continue;
      for (std::sregex_iterator target(text.begin(), text.end(), label), end; target != end; ++target) {
        connect(i, labels.at(target->str()));
      }
    }
  }

  void connect(int from, int to) {
    successors.emplace(from, to);
    predecessors.emplace(to, from);
  }

  Lines with(const char* pattern) const {
    const std::regex wanted(pattern);
    Lines lines;
    for (int i = 0; i < std::ssize(instructions); ++i) {
      if (std::regex_search(instructions[i], wanted)) lines.insert(i);
    }
    return lines;
  }
};

Lines common(const Lines& a, const Lines& b) {
  Lines both;
  std::set_intersection(a.begin(), a.end(), b.begin(), b.end(), std::inserter(both, both.end()));
  return both;
}

Lines reach(int start, const Edges& edges, const Lines& avoided) {
  Lines reached;
  for (std::vector pending{start}; !pending.empty();) {
    const int line = pending.back();
    pending.pop_back();
    if (avoided.contains(line) || !reached.insert(line).second) continue;
    for (auto [edge, end] = edges.equal_range(line); edge != end; ++edge) pending.push_back(edge->second);
  }
  return reached;
}

// Addresses alone do not give a loop, since ptxas moves waits and rare paths to the end of the kernel.
Lines loop_headed_by(int head, const Code& code) {
  const Lines outside = reach(0, code.successors, {head});
  return common(reach(head, code.successors, outside), reach(head, code.predecessors, outside));
}

}  // namespace

std::vector<std::string> spills_in_main_loops(const std::string& listing) {
  const Code code(listing);
  // float32 decode multiplies by FMA, so its loop is known by its copies.
  const Lines products = code.with(code.with("MMA").empty() ? "LDGSTS" : "MMA");
  const Lines exponentials = code.with("EX2"), spills = code.with(R"(\b(LDL|STL)\b)");

  std::map<int, Lines> loops;
  for (const auto& [label, head] : code.labels) {
    Lines loop = loop_headed_by(head, code);
    if (!common(loop, products).empty() && !common(loop, exponentials).empty()) loops[head] = std::move(loop);
  }
  Lines found = loops.empty() ? spills : Lines{};
  for (const auto& loop : loops) {
    const auto is_inside = [&](const auto& other) { return loop.second.contains(other.first); };
    if (std::count_if(loops.begin(), loops.end(), is_inside) == 1) found.merge(common(loop.second, spills));
  }

  std::vector<std::string> texts;
  for (const int line : found) texts.push_back(code.instructions[line]);
  return texts;
}

}  // namespace foveal::compile_check
