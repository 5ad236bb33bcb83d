{{/*
Reads values as the binary reads its variables, so that what would crash a replica is refused here.
charts/tests/test_same_values.py holds the two to each other.
*/}}

{{/* A value as text, without the spaces and quotes around it. */}}
{{- define "dogwatch.text" -}}
{{- if not (kindIs "invalid" .) -}}
{{- regexReplaceAll `(?s)^(?:"(.*)"|'(.*)')$` (toString . | trim) "${1}${2}" | trim -}}
{{- end -}}
{{- end -}}

{{- define "dogwatch.word" -}}
{{- include "dogwatch.text" . | lower -}}
{{- end -}}

{{/* A duration in nanoseconds, or nothing if it is not one of at most 100 years. */}}
{{- define "dogwatch.nanoseconds" -}}
{{- $text := lower . -}}
{{- $part := `[0-9][0-9\s]*(\.\s*[0-9][0-9\s]*)?[a-zµ]+` -}}
{{- $seconds := dict
  "s sec secs second seconds" 1 "m min mins minute minutes" 60 "h hr hrs hour hours" 3600 "d day days" 86400
  "w wk wks week weeks" 604800 "month months" 2630016 "y yr yrs year years" 31557600
-}}
{{- $units := dict "ns nsec nanos" 1 "us usec µs" 1000 "ms msec millis" 1000000 -}}
{{- range $names, $size := $seconds }}{{ $_ := set $units $names (mul $size 1000000000) }}{{ end -}}
{{- $longest := mul 3153600000 1000000000 -}}
{{- $isShort := and (le (len $text) 100) (not (regexMatch `([0-9]\s*){11}` $text)) -}}
{{- $valid := and $isShort (regexMatch (printf `^(0|(\s*%s)+\s*)$` $part) $text) -}}
{{- $total := 0 -}}
{{- range regexFindAll $part $text -1 -}}
  {{- $term := regexReplaceAll `\s` . "" -}}
  {{- $size := 0 -}}
  {{- range $names, $each := $units -}}
    {{- if has (regexFind `[a-zµ]+` $term) (splitList " " $names) }}{{ $size = $each }}{{ end -}}
  {{- end -}}
  {{- $whole := regexFind `^[0-9]+` $term | atoi -}}
  {{- $valid = and $valid $size (le $whole (div $longest $size)) -}}
  {{- $digits := regexFind `\.[0-9]+` $term | trimPrefix "." -}}
  {{- if and $valid $digits -}}
    {{- /* A fraction must come to whole seconds from hours up, and to whole nanoseconds below. */ -}}
    {{- $step := ge $size (mul 3600 1000000000) | ternary 1000000000 1 -}}
    {{- $scaled := mul (atoi $digits) (div $size $step) -}}
    {{- $denominator := repeat (len $digits) "0" | print "1" | atoi -}}
    {{- $valid = and (gt $size 1) (eq (mod $scaled $denominator) 0) -}}
    {{- $total = div $scaled $denominator | mul $step | add $total -}}
  {{- end -}}
  {{- $total = mul $whole $size | add $total -}}
  {{- $valid = and $valid (le $total $longest) -}}
{{- end -}}
{{- if $valid }}{{ $total }}{{ end -}}
{{- end -}}

{{/* Takes a value's name, its text, and the least and the most that it may be. Gives its nanoseconds. */}}
{{- define "dogwatch.check.duration" -}}
{{- $name := index . 0 }}{{ $text := index . 1 }}{{ $least := index . 2 }}{{ $most := index . 3 -}}
{{- $amount := include "dogwatch.nanoseconds" $text -}}
{{- if not $amount -}}
{{- fail (printf "%s: %q is not a duration such as 30s, 45m or 1.5h" $name $text) -}}
{{- else if lt (atoi $amount) (include "dogwatch.nanoseconds" $least | atoi) -}}
{{- fail (printf "%s: %q is below %s" $name $text $least) -}}
{{- else if gt (atoi $amount) (include "dogwatch.nanoseconds" $most | atoi) -}}
{{- fail (printf "%s: %q is above %s" $name $text $most) -}}
{{- end -}}
{{- $amount -}}
{{- end -}}

{{/* Takes a name and a value that must be a duration above zero. Null leaves the binary's default. */}}
{{- define "dogwatch.check.period" -}}
{{- if not (kindIs "invalid" (last .)) -}}
{{- $_ := include "dogwatch.check.duration" (list (first .) (include "dogwatch.text" (last .)) "1ns" "36500d") -}}
{{- end -}}
{{- end -}}

{{/* Takes a name and a value that may be empty, off or never. Gives its nanoseconds, or 0 for none. */}}
{{- define "dogwatch.check.limit" -}}
{{- $text := include "dogwatch.word" (last .) -}}
{{- include "dogwatch.check.duration" (list (first .) (has $text (list "" "off" "never") | ternary "0" $text) "0" "36500d") -}}
{{- end -}}

{{/* Takes a name and a CPU threshold. */}}
{{- define "dogwatch.check.cpu" -}}
{{- $text := include "dogwatch.text" (last .) -}}
{{- if not (has (lower $text) (list "" "off")) -}}
  {{- $number := regexFind `^\+?([0-9]+\.?[0-9]*|\.[0-9]+)` $text -}}
  {{- $suffix := trimPrefix $number $text -}}
  {{- $exponents := dict "n" "e-9" "u" "e-6" "m" "e-3" "k" "e3" "M" "e6" "G" "e9" -}}
  {{- $cores := get $exponents $suffix | default $suffix | print $number | float64 -}}
  {{- if not (and $number (or (hasKey $exponents $suffix) (regexMatch `^([eE][-+]?[0-9]+)?$` $suffix)) (gt $cores 0.0) (le $cores 4.0)) -}}
    {{- fail (printf "%s: %q is not an amount of CPU from 1m to 4, such as 100m" (first .) $text) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes a name, a value, a pattern that it must fit unless it is empty, and what that stands for. */}}
{{- define "dogwatch.check.form" -}}
{{- $text := index . 1 | default "" -}}
{{- if and (trim $text) (not (regexMatch (printf "^(?:%s)$" (index . 2)) $text)) -}}
{{- fail (printf "%s: %q is not %s" (index . 0) $text (index . 3)) -}}
{{- end -}}
{{- end -}}
